# Holds the number of compilers that run at once to --jobs. Set above: the functions run and run_in_slot.

# One that another has started, or that reads from a pipe, would wait for a slot that the other holds or needs.
[ -n "$WHEELKIT_HAS_SLOT" ] && run "$@"
previous=
for argument do
    case $previous:$argument in
        -o:* | -MF:*) ;;
        *:- | *:/dev/stdin | *:/dev/fd/*) run "$@" ;;
    esac
    previous=$argument
done
run_in_slot "$@"
