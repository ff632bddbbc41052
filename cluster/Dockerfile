# One image for the job, the scheduler and the workers, so that their versions agree. From the checkout:
#   docker build -f cluster/Dockerfile -t IMAGE .
FROM python:3.12-slim

WORKDIR /app
COPY pyproject.toml README.md ./
COPY dz dz
RUN pip install --no-cache-dir ".[hdf5,cluster,s3,azure]" && rm -r dz

COPY cluster cluster
RUN useradd --create-home --uid 1000 dz
USER 1000
ENV PYTHONUNBUFFERED=1
CMD ["python", "cluster/job.py", "--help"]
