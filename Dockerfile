# Any Debian or Ubuntu image with Python 3.10 to 3.12 and its venv module. Its Python packages stay visible.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}
USER root

# For instance "openmpi-bin openssh-client openssh-server" for framework="mpi".
ARG APT_PACKAGES=""
RUN if [ -n "${APT_PACKAGES}" ]; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends ${APT_PACKAGES} \
        && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*; \
    fi

# pip reads these during the build. They are not kept in the image's environment.
ARG PIP_CERT
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL

# The large packages come first, so that a change to the plugin does not install them again.
ARG PYTHON_PACKAGES="torch==2.13.0 scikit-learn"
# GKE mounts the NVIDIA driver's programs and libraries in /usr/local/nvidia.
ENV PATH=/opt/venv/bin:${PATH}:/usr/local/nvidia/bin:/usr/local/cuda/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}}
RUN python3 -m venv --system-site-packages /opt/venv && pip install --no-cache-dir ${PYTHON_PACKAGES}

COPY setup.py pyproject.toml README.md LICENSE /tmp/plugin/
COPY flytekitplugins /tmp/plugin/flytekitplugins
RUN pip install --no-cache-dir /tmp/plugin && rm -rf /tmp/plugin

# `pyflyte register` unpacks code in /root unless told otherwise, so the user owns that folder. The user is given by
# number because Kubernetes cannot check runAsNonRoot against a name.
RUN useradd --uid 10001 --home-dir /root --no-create-home flyte && chown -R flyte: /root
COPY --chown=10001 examples /root
WORKDIR /root
USER 10001
