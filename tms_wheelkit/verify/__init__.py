"""Check whether a wheel or an environment will install, load and run on its target."""
