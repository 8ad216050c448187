      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: %(repository)s
          ref: %(ref)s
          path: .tms-wheelkit
          persist-credentials: false
