"""The bundled rules, one file per family or theme."""
