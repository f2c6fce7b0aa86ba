# This image has not been built. docs/deployment.md says what is tested.
FROM python:3.11-slim

# Leave empty for the engine alone, with no torch.
ARG EXTRAS=tracking,speech

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY streamproc /src/streamproc
COPY sessions /src/sessions
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}" \
    && useradd --create-home --uid 1000 streamproc \
    && install --directory --owner streamproc /data

USER streamproc
WORKDIR /data
# Downloaded and exported models, and the state folder.
VOLUME /data
ENV STREAMPROC_HOST=0.0.0.0 STREAMPROC_CACHE=/data/cache HF_HOME=/data/hub STATE_DIRECTORY=/data/state \
    NUMBA_CACHE_DIR=/data/cache/numba
EXPOSE 8765

# The first start downloads the models.
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8765); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["streamproc", "serve"]
CMD ["tracking", "speech"]
