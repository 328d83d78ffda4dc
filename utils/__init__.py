"""The classic import names. docs/migrating.md describes them."""
