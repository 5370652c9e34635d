//! Receivers in processes of their own, which attach to this card and meet in its XRC domain.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use mlx4_vfio::Qpn;

use super::job::Receivers;
use super::receiver::{News, Orders, Part, Ready};
use super::report::Tally;
use crate::terminal::check_interrupt;

pub(super) struct Processes {
    children: Vec<Child>,
    /// With the process that sent it. `None` is the end of its output.
    news: mpsc::Receiver<(usize, Option<News>)>,
}

impl Processes {
    /// `device` is the name under which the card is shared, and `domain` the file of the XRC domain.
    pub(super) fn start(device: &str, domain: &Path, first: Part) -> Result<(Self, Vec<Ready>)> {
        let (sender, news) = mpsc::channel();
        let mut all = Self { children: Vec::new(), news };
        for nth in 0..first.of {
            let mut command = Command::new(std::env::current_exe()?);
            let child = command.arg("xrc-receiver").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let child = all.children.push_mut(child.context("cannot start a receiver process")?);
            let orders = Orders { device: device.into(), domain: domain.into(), part: Part { nth, ..first } };
            let (input, output) =
                child.stdin.as_mut().zip(child.stdout.take()).context("a receiver has no pipes")?;
            writeln!(input, "{}", serde_json::to_string(&orders)?)
                .context("a receiver process has ended early")?;
            let sender = sender.clone();
            std::thread::spawn(move || {
                let lines =
                    BufReader::new(output).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
                lines.map(Some).chain([None]).try_for_each(|news| sender.send((nth as usize, news)))
            });
        }
        let ready = all.collect(|news| if let News::Ready(ready) = news { Some(ready) } else { None })?;
        Ok((all, ready))
    }

    /// One answer from each process, in their order.
    fn collect<T>(&self, pick: impl Fn(News) -> Option<T>) -> Result<Vec<T>> {
        const SLICE: Duration = Duration::from_millis(100);
        /// Of silence from all. One of them may have a million SRQs to make.
        const MOST_SLICES: u32 = 6000;
        let (mut answers, mut silence) = (std::collections::BTreeMap::new(), 0..MOST_SLICES);
        while answers.len() < self.children.len() {
            check_interrupt()?;
            match self.news.recv_timeout(SLICE) {
                Ok((nth, _)) if answers.contains_key(&nth) => {}
                Ok((nth, news)) => {
                    answers.extend(pick(self.unless_failed(nth, news)?).map(|answer| (nth, answer)))
                }
                Err(RecvTimeoutError::Timeout) if silence.next().is_some() => {}
                Err(_) => bail!("a receiver process does not answer"),
            }
        }
        Ok(answers.into_values().collect())
    }

    fn unless_failed(&self, nth: usize, news: Option<News>) -> Result<News> {
        let pid = self.children[nth].id();
        match news {
            Some(News::Failed(why)) => bail!("receiver process {pid}: {why}"),
            Some(news) => Ok(news),
            None => check_interrupt().and_then(|()| bail!("receiver process {pid} has died")),
        }
    }
}

impl Receivers for Processes {
    fn start(&mut self, targets: Vec<Qpn>) -> Result<()> {
        let line = serde_json::to_string(&targets)?;
        self.children.iter_mut().try_for_each(|child| {
            let sent = child.stdin.iter_mut().try_for_each(|input| writeln!(input, "{line}"));
            sent.with_context(|| format!("receiver process {} has died", child.id()))
        })
    }

    fn reap(&mut self, freed: &mut Vec<u32>) -> Result<()> {
        for (nth, news) in self.news.try_iter() {
            if let News::Freed(more) = self.unless_failed(nth, news)? {
                freed.extend(more);
            }
        }
        Ok(())
    }

    fn tallies(&mut self) -> Result<Vec<Tally>> {
        self.children.iter_mut().for_each(|child| child.stdin = None);
        self.collect(|news| if let News::Done(tally) = news { Some(tally) } else { None })
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for child in &mut self.children {
            // The owner cleans up after a client, however that ends.
            drop(child.kill().and_then(|()| child.wait()));
        }
    }
}
