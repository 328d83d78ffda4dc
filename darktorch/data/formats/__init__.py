"""One module per dataset format. All of them return the records of `darktorch.data.records`."""
