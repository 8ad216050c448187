# Defines `relative` for cached.sh. In a container only two kinds of path differ between builds: a build folder with a
# random name, and the packages of each Python. Set above: packages, a link to those.

here=$(pwd -P)
relative() {
    case $path in
        "$here") path=. ;;
        "$here"/?*) path=${path#"$here"/}; case $path in -* | /*) path=./$path ;; esac ;;
        */site-packages/*)
            [ "${path%%/site-packages/*}/site-packages" -ef "$packages" ] && path=$packages/${path#*/site-packages/} ;;
    esac
}
