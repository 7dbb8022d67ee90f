"""A module or a folder for each study. `analyses/catalogue.py` names them."""
