# The image for `mql cluster --kubernetes`.
#   docker build -t mql-tf .                              CPU
#   docker build -t mql-tf --build-arg EXTRAS='[cuda]' .  NVIDIA GPUs
FROM python:3.14-slim
ARG EXTRAS=""

COPY setup.py pyproject.toml constraints.txt README.md /source/
COPY mql_tf /source/mql_tf
COPY tfrecords_builder /source/tfrecords_builder
COPY trainers /source/trainers
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}" \
    && rm -r /source

# GKE mounts NVIDIA's driver libraries here, and does not add them to the search path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# Training needs none of the pretrained assets. Other commands fetch them into the home directory.
RUN useradd --create-home --uid 1000 mql
USER 1000
WORKDIR /home/mql
CMD ["mql", "--help"]
