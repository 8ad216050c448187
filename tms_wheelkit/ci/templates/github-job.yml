
  # The wheels become the release's assets, and their index goes to whl/ on the branch gh-pages.
  publish:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pages: write
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheels
          path: dist
%(checkout)s      - uses: %(uses)s
        env:
          GH_TOKEN: ${{ github.token }}
        with:
          command: publish
          wheels: dist
