
  # Needs a trusted publisher on PyPI that names this file and the environment "pypi".
  publish:
    # Without !cancelled(), a job that the reusable workflow skips may skip this one too.
    if: >-
      !cancelled() && github.ref_type == 'tag'
      && needs.wheels.result == 'success' && needs.wheels.outputs.has-wheels == 'true'
    needs: wheels
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheels
          path: dist
      - name: Leave out the debug files of --strip
        run: rm -rf dist/debug
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
        with:
          packages-dir: dist
          skip-existing: true
          attestations: true
