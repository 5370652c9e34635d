# The README's steps for a card, as they are written there.

sudo() { "$@"; }

in_guest() {
    load_linux
    awk '/^```/ { fences++; next } fences == 5' /share/README.md | sed "s/03:00.0/${CARD1#0000:}/" >steps
    has steps doctor bind selftest xrc unbind
    USER=user
    while read -r step; do
        case $step in
        *doctor*) refused 'fix: run .mlx4ctl bind' eval "$step" ;;
        *) eval "$step" </dev/null ;;
        esac
    done <steps
}
