"""List-mode formats, each with its scanner, norm and singles."""
