//! `mlx4ctl boot`: bring-up, one stage at a time.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use mlx4_model::layout::command::Command;
use mlx4_vfio::Stage;
use mlx4_vfio::inspect::IcmTable;
use mlx4_vfio::trace::Event;
use serde_json::json;

use super::stage_parser;
use crate::card::CardArgs;
use crate::fields::{self, meaning};
use crate::terminal::print;

/// The replies that say what the card can do.
const SHOWN: [&str; 2] = ["QUERY_FW", "QUERY_DEV_CAP"];

#[derive(clap::Args)]
pub struct Args {
    /// Undo it all after this stage
    #[arg(long, value_name = "STAGE", default_value = "ports", value_parser = stage_parser())]
    stop_after: Stage,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    card: CardArgs,
}

fn milliseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e4).round() / 10.0
}

pub fn run(args: &Args) -> Result<()> {
    let (sender, replies) = mpsc::channel();
    let is_live = !args.json;
    let watcher = move |event: &Event<'_>| match *event {
        // At once, so that a card which hangs shows how far it came.
        Event::Stage { stage, time, .. } if is_live => {
            drop(print(format_args!("{stage:20}{:9.1} ms", milliseconds(time))))
        }
        Event::Reply { opcode, status: 0, output, .. } => {
            if let Some(command) = Command::by_opcode(opcode).filter(|command| SHOWN.contains(&command.name))
            {
                let mut values = fields::output(opcode, 0, output);
                values.retain(fields::Value::is_named);
                drop(sender.send((command.name, values)));
            }
        }
        _ => {}
    };
    let mut replies_seen = Vec::new();
    let outcome = args.card.hold(args.stop_after, watcher, |console, inspector| {
        replies_seen.extend(replies.try_iter());
        Ok((
            console.stages().to_vec(),
            inspector.snapshot().map(|snapshot| snapshot.tables).unwrap_or_default(),
        ))
    });
    replies_seen.extend(replies.try_iter());
    if is_live {
        for (name, values) in &replies_seen {
            print(format_args!("\n{name}\n{}", fields::table(values, false, 2).trim_end()))?;
        }
    }
    let (stages, tables) = outcome?;
    if is_live {
        return if tables.is_empty() { Ok(()) } else { print(format_args!("\n{}", layout(&tables))) };
    }
    let stages =
        stages.iter().map(|&(stage, time)| json!({ "stage": stage.to_string(), "ms": milliseconds(time) }));
    let tables = tables.iter().map(crate::files::dump::describe_table);
    let mut document = json!({
        "model": args.card.locator()?.is_model(),
        "stages": stages.collect::<Vec<_>>(),
        "icm": tables.collect::<Vec<_>>(),
    });
    replies_seen.iter().for_each(|(name, values)| document[name.to_lowercase()] = json!(values));
    print(format_args!("{document:#}"))
}

fn layout(tables: &[IcmTable]) -> String {
    let mut text = format!("{:16}{:>13}{:>10}{:>7}{:>12}", "ICM", "Address", "Entries", "Bytes", "Size");
    for IcmTable { name, address, entries, entry_bytes, .. } in tables {
        let size = meaning::size(u128::from(*entries) * u128::from(*entry_bytes));
        text += &format!("\n  {name:14}{address:#13x}{entries:10}{entry_bytes:7}{size:>12}");
    }
    text
}
