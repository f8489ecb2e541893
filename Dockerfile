# The app and the notebooks. docs/installing.md has the commands. This file has never been built.
FROM python:3.13-slim

RUN useradd --create-home tffdp
USER tffdp
COPY --chown=tffdp . /home/tffdp/kit
WORKDIR /home/tffdp/kit
ENV PATH=/home/tffdp/venv/bin:$PATH PIP_NO_CACHE_DIR=1

RUN python -m venv /home/tffdp/venv \
 && pip install -r requirements.txt -c requirements-dev.txt shap streamlit "jupyterlab>=4,<5" \
 && pip install --no-deps --ignore-requires-python -r requirements-tff.txt \
 && ln -s ../runs notebooks/runs

# Docker cannot forward a port to a container's own loopback. The app has no password, so
# publish it on the host's loopback alone: -p 127.0.0.1:8501:8501
CMD ["tffdp", "app", "--all-interfaces"]
