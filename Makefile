# make install [PREFIX=/usr/local] [DESTDIR=], and make uninstall with the same.
PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
export CARGO_TARGET_DIR

built = $(CARGO_TARGET_DIR)/release
root = $(DESTDIR)$(PREFIX)
bash = share/bash-completion/completions/mlx4ctl
zsh = share/zsh/site-functions/_mlx4ctl
fish = share/fish/vendor_completions.d/mlx4ctl.fish
unit = lib/systemd/system/mlx4-share@.service
library = lib/mlx4-vfio/libmlx4_verbs.so

.PHONY: all install uninstall

# Cargo knows what is out of date. Root may have no cargo, and then installs what a user has built.
all:
	@if command -v $(CARGO) >/dev/null; then $(CARGO) build --release --locked; \
	elif [ -f "$(built)/libmlx4_verbs.so" ]; then echo "there is no $(CARGO) here, so $(built) is installed as it is"; \
	else echo "there is no $(CARGO) here; run make first, as a user who has it" >&2; exit 1; fi

install: all
	install -D -m 755 "$(built)/mlx4ctl" "$(root)/bin/mlx4ctl"
	install -D -m 644 "$(built)/libmlx4_verbs.so" "$(root)/$(library)"
	umask 022 && "$(built)/mlx4ctl" man "$(root)/share/man/man1"
	"$(built)/mlx4ctl" completions bash | install -D -m 644 /dev/stdin "$(root)/$(bash)"
	"$(built)/mlx4ctl" completions zsh | install -D -m 644 /dev/stdin "$(root)/$(zsh)"
	"$(built)/mlx4ctl" completions fish | install -D -m 644 /dev/stdin "$(root)/$(fish)"
	sed 's|/usr/local/bin/mlx4ctl|"$(PREFIX)/bin/mlx4ctl"|' tools/mlx4-share@.service | install -D -m 644 /dev/stdin "$(root)/$(unit)"

uninstall:
	rm -f $(foreach file,bin/mlx4ctl $(library) $(bash) $(zsh) $(fish) $(unit),"$(root)/$(file)")
	rm -f "$(root)"/share/man/man1/mlx4ctl.1 "$(root)"/share/man/man1/mlx4ctl-*.1
	[ ! -d "$(root)/lib/mlx4-vfio" ] || rmdir "$(root)/lib/mlx4-vfio"
