# Defines `relative`, which rewrites $path to count from the working folder, so that it is the same in every run.
# Set above: attempt, source and cache (real paths), attempt_to_cache, and the function respell.

here=$(pwd -P)
way_up() {
    way= rest=${here#"$1"}
    case $here/ in
        "$1"/*) while [ -n "$rest" ]; do way=../$way rest=${rest%/*}; done; way=${way:-./} ;;
    esac
}
way_up "$source"; to_source=$way
way_up "$attempt"; to_attempt=$way

relative() {
    [ -n "$to_attempt" ] || return 0
    respell
    case $path in
        "$here") path=. ;;
        "$here"/?*) path=${path#"$here"/}; case $path in -* | /*) path=./$path ;; esac ;;
        "$source" | "$source"/*) path=${to_source:-${to_attempt}source/}.${path#"$source"} ;;
        "$attempt"/environment/lib*/python*/site-packages/*) path=${to_attempt}packages/${path#"$attempt"/*/site-packages/} ;;
        "$attempt"/*) path=$to_attempt${path#"$attempt"/} ;;
        "$cache"/*) path=$to_attempt$attempt_to_cache${path#"$cache"} ;;
    esac
}
