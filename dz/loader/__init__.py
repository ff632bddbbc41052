"""From a dataset to batches, through one line of stages.

1. `sampler` says which rows fill each shuffle buffer, and which of them make each batch.
2. `requests` turns rows into read requests, each for some neighbouring chunks of one array.
3. `fetch` performs a request, checks the chunks, and keeps them while later buffers need them.
4. `decode` writes the wanted rows of the chunks to the shuffle buffer.
5. `collate` gathers a batch from the buffer, and expands it.
6. `adapters` hand it to a framework.

`chunks` joins stages 2 to 4 for one dataset. `epoch` runs the line in threads; `dataset[i]` enters it at stage 2.
`kernels` has the inner loops of stages 3 to 5 as machine code, and `local` does stages 2 to 4 in one call of it.
"""
