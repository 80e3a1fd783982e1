FROM python:3.11-slim AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
RUN useradd --uid 1000 --create-home denoised && pip install 'pip>=25.1'
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
RUN pip install --group api

FROM base AS api
COPY denoised denoised
RUN pip install --no-deps .
USER denoised
WORKDIR /home/denoised
CMD ["denoised", "api"]

FROM base AS worker
# g++ compiles the U-Net on a host with no GPU. PyPI's torch brings its own CUDA libraries.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists
RUN pip install torch
COPY denoised denoised
RUN pip install . && install --directory --owner denoised /cache
USER denoised
WORKDIR /home/denoised
CMD ["denoised", "worker"]
