"""The package's version, which a checkout that is not installed has no other record of."""

VERSION = "0.1.0"
