# Takes the place of a project's own ccache or sccache.
case $1 in -* | "") exit 0 ;; esac
exec "$@"
