"""JupyterLab, with a hook that leaves dead widgets out of saved notebooks. It runs after any hook of the user's."""

import sys

from jupyterlab.labapp import LabApp

from workbench.display.controls import drop_widgets

if __name__ == "__main__":
    server = LabApp.initialize_server(sys.argv[1:])
    server.contents_manager.register_pre_save_hook(drop_widgets)
    server.start()
