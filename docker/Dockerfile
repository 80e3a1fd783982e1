# scripts/stand-in-base reads the Python version and the Debian release from this line.
FROM python:3.15-slim-trixie AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 1000 --create-home denoised
# A new volume takes its owner from the folder that it is mounted on.
RUN install --directory --owner denoised --group denoised /results /cache
WORKDIR /source

# Each stage copies a file just before its first use, so that a change of source reinstalls no dependency.
FROM base AS api
COPY constraints.txt pyproject.toml ./
RUN pip install --constraint constraints.txt --group api
COPY README.md LICENSE ./
COPY denoised denoised
RUN pip install --no-deps .
USER denoised
WORKDIR /home/denoised
CMD ["denoised", "api"]

FROM base AS worker
# g++ compiles the U-Net for a CPU, and Triton's launchers for a GPU. torch's CUDA builds bring their own CUDA libraries.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists
COPY constraints.txt ./
# Where torch comes from, such as https://download.pytorch.org/whl/cpu. Empty means pip's ordinary index.
ARG TORCH_INDEX_URL=
# torch is fetched from that index alone, so that a missing version is an error and never another build.
# Its dependencies may come from either index: PyTorch's own lack some of the versions in constraints.txt.
RUN pip download --constraint constraints.txt --no-deps --dest /tmp/torch \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    && pip install --constraint constraints.txt \
        ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} /tmp/torch/*.whl \
    && rm -r /tmp/torch
COPY pyproject.toml ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
        print(*project['dependencies'], *project['optional-dependencies']['text'], sep='\n')" \
        > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt
COPY README.md LICENSE ./
COPY denoised denoised
RUN pip install --no-deps .
USER denoised
WORKDIR /home/denoised
CMD ["denoised", "worker"]
