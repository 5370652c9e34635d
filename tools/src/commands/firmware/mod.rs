//! The commands for a card that does not come up: `boot`, `cmd` and `dump`.

pub mod boot;
mod guard;
pub mod shell;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::TypedValueParser;
use mlx4_vfio::Stage;

use crate::card::CardArgs;
use crate::card::link::{LINK_WAIT, await_links};
use crate::terminal::print;

fn stage_parser() -> impl TypedValueParser<Value = Stage> {
    let names = clap::builder::PossibleValuesParser::new(Stage::ALL.iter().map(Stage::to_string));
    names.try_map(|name| Stage::ALL.iter().copied().find(|stage| stage.to_string() == name).ok_or("no stage"))
}

#[derive(clap::Args)]
pub struct DumpArgs {
    /// Where the bundle goes [default: mlx4-dump-PID-N.json]
    file: Option<PathBuf>,
    /// Opening resets the card, so wait this long for its links to come back
    #[arg(long, value_name = "SECONDS", default_value_t = LINK_WAIT.as_secs() as u16)]
    wait: u16,
    #[command(flatten)]
    card: CardArgs,
}

pub fn dump(args: &DumpArgs) -> Result<()> {
    args.card.require_own_card()?;
    let mut card = args.card.clone();
    card.dump = args.file.clone().or(card.dump);
    let path = card.run(
        |profile| profile,
        |device, _| {
            await_links(device, Duration::from_secs(args.wait.into()))?;
            crate::files::dump::write_now("mlx4ctl dump", card.dump.as_deref())
        },
    )?;
    print(format_args!("wrote {}", path.display()))
}
