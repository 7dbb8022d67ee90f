"""From a folder, a hub id or an object to a `Model`."""
