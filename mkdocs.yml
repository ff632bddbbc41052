site_name: dz
site_description: Turn files that do not fit in memory into shuffled training batches.
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site opens from a folder, with no server.

theme:
  name: readthedocs
  navigation_depth: 3

hooks:
  - docs/site_hooks.py
exclude_docs: |
  site_hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            # The second filter hides methods that only dz itself calls.
            filters: ["!^_", "!^(of_rows|of_store|to_json)$"]
            heading_level: 3
            inherited_members: true  # The steps of Pipeline come from its bases.
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Learn:
      - tutorial.md
      - recipes.md
      - choosing.md
      - examples.md
  - Read:
      - sources.md
      - csv.md
      - json.md
      - arrays.md
      - images.md
  - Build:
      - steps.md
      - splits.md
      - ids.md
      - lists.md
      - series.md
      - joins.md
      - clusters.md
  - Train and serve:
      - training.md
      - frameworks.md
      - trainers.md
      - serving.md
  - Look up:
      - reference.md
      - command.md
      - format.md
      - performance.md
      - peers.md
  - Change dz:
      - architecture.md
      - kernels.md
