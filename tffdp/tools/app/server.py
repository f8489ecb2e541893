"""Serves the page, to this machine alone unless told otherwise.

This file is also the script that Streamlit runs at each click, with the folder of runs as argument.
"""

import os
import socket
import sys
import warnings
from pathlib import Path

from tffdp.errors import UsageError, require_library, whole_number
from tffdp.paths import typed_path

_LOOPBACK = "127.0.0.1"
# As flags, these beat Streamlit's environment variables and the user's config.toml.
_OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.showErrorLinks": False,
    "client.showSidebarNavigation": False,
    "client.toolbarMode": "minimal",  # no button to deploy
    "logger.hideWelcomeMessage": True,
    "runner.magicEnabled": False,  # which would put this file's docstring on the page
    "server.allowedHosts": ["localhost", _LOOPBACK],  # against DNS rebinding
    "server.baseUrlPath": "",
    "server.enableCORS": True,
    "server.fileWatcherType": "none",
    "server.headless": True,  # no prompt for an e-mail address
    "theme.base": "light",  # as the plots are
    "theme.primaryColor": "#0072B2",
}


def serve(folder: str = "runs", *, port: int = 8501, all_interfaces: bool = False) -> None:
    """Serves until Ctrl-C or SIGTERM."""
    require_library("streamlit", extra="app")
    runs = typed_path(folder)
    if not runs.is_dir() and (folder != "runs" or runs.exists()):  # a first run makes runs/
        raise UsageError(f"{runs} is not a folder. Name a folder of runs.")
    port = whole_number("port", port, most=65535)
    address = "0.0.0.0" if all_interfaces else _LOOPBACK
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UsageError(f"Cannot listen on port {port}: {cause}. Choose another --port.") from None
    if all_interfaces:
        warnings.warn(
            f"The app listens on all interfaces, and has no password: whoever reaches port {port} "
            f"can read the runs and start more. Publish a container's port on {_LOOPBACK} only.",
            stacklevel=1,
        )

    from streamlit import net_util
    from streamlit.web import bootstrap

    # To judge a foreign page's origin, Streamlit would ask a web service for our address.
    net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]
    options = _OPTIONS | {"server.address": address, "server.port": port}
    bootstrap.load_config_options(options)
    print(f"The app is at http://{_LOOPBACK}:{port}. Ctrl-C stops it.", flush=True)

    bootstrap.run(__file__, False, [str(runs)], options)


def _show_page(folder: Path) -> None:
    import streamlit as st

    from tffdp.tools.app import training, views
    from tffdp.tools.reports.content import STYLE

    st.set_page_config(page_title="tffdp", layout="wide")
    st.html(STYLE)
    pages = [
        st.Page(lambda: views.show_runs(folder), title="Runs", url_path="runs"),
        st.Page(views.show_budget, title="Budget", url_path="budget"),
        st.Page(lambda: training.show_training(folder), title="Train", url_path="train"),
    ]
    with views.showing_errors():
        st.navigation(pages, position="top").run()


if __name__ == "__main__":
    _show_page(Path(sys.argv[1]))
