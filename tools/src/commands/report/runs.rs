//! The runs in some files: which of them are one, and how two differ.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::results::{Bench, Body, Document, Row, Saved, System};
use crate::text::printable;

/// perftest chooses these by the size and the count, so the files of one sweep may differ in them.
const DERIVED: [&str; 3] = ["CQ_Moderation", "TX_depth", "RX_depth"];
/// These change how a figure is written, and not what was measured.
const NOTATION: [&str; 3] = ["bandwidth_unit", "time_unit", "repeats"];

pub struct Run {
    pub name: String,
    /// Its place among the runs.
    pub index: usize,
    pub document: Document,
    pub settings: BTreeMap<String, String>,
    /// Those that it was joined from, in the order of its rows.
    pub files: Vec<String>,
}

impl Run {
    pub fn bench(&self) -> Option<&Bench> {
        match &self.document.body {
            Body::Bench(bench) => Some(bench),
            Body::Scale { .. } => None,
        }
    }

    pub fn is_model(&self) -> bool {
        self.settings.get("model").is_some_and(|model| model == "true")
    }

    pub fn is_in_cycles(&self) -> bool {
        self.settings.get("time_unit").is_some_and(|unit| unit == "cycles")
    }

    /// What it was measured on, in one line.
    pub fn provenance(&self) -> String {
        const MODEL: &str = "a software model, not a card";
        let Some(System { origin, doorbell, pcie_link, cpu, .. }) = &self.document.system else {
            return match self.settings.get("Device") {
                _ if self.is_model() => MODEL.into(),
                Some(device) => format!("perftest on {device}"),
                None => "a printed table that names no device".into(),
            };
        };
        let card = if origin.model {
            MODEL.into()
        } else {
            format!("{}, firmware {}", origin.device, origin.firmware)
        };
        let cut = (!self.document.complete).then(|| "cut short".into());
        let parts = [Some(card), pcie_link.clone(), Some(format!("{doorbell} doorbells")), cpu.clone(), cut];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    /// Each setting that both state and that differs, with its value here and there.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = [&'a str; 3]> {
        let both =
            self.settings.iter().filter_map(|(key, ours)| Some([&**key, ours, other.settings.get(key)?]));
        both.filter(|[key, ours, theirs]| ours != theirs && !NOTATION.contains(key))
    }

    /// The settings that are not the same in all of `runs` that state them.
    pub fn varying<'a>(runs: &[&'a Self]) -> HashSet<&'a str> {
        let mut first = HashMap::new();
        let all =
            runs.iter().flat_map(|run| &run.settings).filter(|(key, _)| !NOTATION.contains(&key.as_str()));
        all.filter(|&(key, value)| *first.entry(key).or_insert(value) != value)
            .map(|(key, _)| key.as_str())
            .collect()
    }

    fn only_row(&self) -> Option<&Row> {
        self.bench().and_then(|bench| <&[Row; 1]>::try_from(&bench.sweep[..]).ok()).map(|[row]| row)
    }

    /// Of a run of one size: the derived settings, apart from those that its size or its count has forced.
    fn chosen(&self, row: &Row) -> [Option<String>; 3] {
        let is_forced = |key: &str, value: &str| {
            value == row.iterations.to_string() || key == "CQ_Moderation" && value == "1" && row.size > 8192
        };
        DERIVED.map(|key| self.settings.get(key).filter(|value| !is_forced(key, value)).cloned())
    }
}

/// A run that more sizes may join.
struct Sweep {
    index: usize,
    sizes: HashSet<u32>,
    chosen: [Option<String>; 3],
}

impl Sweep {
    fn takes(&self, size: u32, chosen: &[Option<String>; 3]) -> bool {
        !self.sizes.contains(&size)
            && self
                .chosen
                .iter()
                .zip(chosen)
                .all(|(ours, theirs)| ours.is_none() || theirs.is_none() || ours == theirs)
    }
}

/// A file's name without its size, which the other files of its sweep are likely to share.
fn pattern(file: &str, size: u32) -> String {
    let mut forms =
        [(0, ""), (10, "k"), (20, "m")].into_iter().filter(|(shift, _)| size.is_multiple_of(1 << shift));
    let file = file.to_lowercase();
    let is_digit = |letter: char| letter.is_ascii_digit();
    let without = |form: String| {
        let mut places = file.rmatch_indices(&form).map(|(at, _)| (&file[..at], &file[at + form.len()..]));
        places
            .find(|(before, after)| !before.ends_with(is_digit) && !after.starts_with(is_digit))
            .map(|(before, after)| format!("{before}{after}"))
    };
    forms.find_map(|(shift, unit)| without(format!("{}{unit}", size >> shift))).unwrap_or(file)
}

/// Runs of one size each, with the same settings and different sizes, become one. Nothing else is joined or left out.
pub fn gather(files: Vec<(PathBuf, Vec<Saved>)>) -> Vec<Run> {
    let mut stems = HashMap::<_, usize>::new();
    files
        .iter()
        .for_each(|(path, _)| *stems.entry(path.file_stem().map(ToOwned::to_owned)).or_default() += 1);
    let (mut runs, mut sweeps) = (Vec::<Run>::new(), Vec::<Sweep>::new());
    // The latest sweep of each set of settings, under each pattern of names, and under none.
    let mut latest = HashMap::new();
    for (path, saved) in files {
        let stem = path.file_stem().filter(|&stem| stems[&Some(stem.to_owned())] == 1);
        let (name, file) =
            (printable(&stem.map_or(&*path, Path::new).display().to_string()), path.display().to_string());
        for Saved { document, settings } in saved {
            let run =
                Run { name: name.clone(), index: runs.len(), document, settings, files: vec![file.clone()] };
            let Some(row) = run.only_row().cloned() else {
                runs.push(run);
                continue;
            };
            let (chosen, mut identity) = (run.chosen(&row), run.settings.clone());
            identity.retain(|key, _| !DERIVED.contains(&&**key));
            // Without a banner, only being in one file shows that two tables are of one test.
            identity.entry("test".into()).or_insert_with(|| format!("{file} {}", row.average.is_some()));
            let keys = [Some(pattern(&file, row.size)), None].map(|pattern| (identity.clone(), pattern));
            let found = keys.iter().find_map(|key| latest.get(key).copied());
            let nth =
                found.filter(|&nth: &usize| sweeps[nth].takes(row.size, &chosen)).unwrap_or(sweeps.len());
            latest.extend(keys.map(|key| (key, nth)));
            let Some(sweep) = sweeps.get_mut(nth) else {
                sweeps.push(Sweep { index: runs.len(), sizes: [row.size].into(), chosen });
                runs.push(run);
                continue;
            };
            let whole = &mut runs[sweep.index];
            sweep.sizes.insert(row.size);
            for ((key, ours), theirs) in DERIVED.iter().zip(&mut sweep.chosen).zip(chosen) {
                *ours = ours.take().or(theirs);
                whole.settings.extend(ours.clone().map(|value| ((*key).into(), value)));
            }
            whole.document.complete &= run.document.complete;
            whole.files.extend(run.files);
            if let Body::Bench(bench) = &mut whole.document.body {
                bench.sweep.push(row);
            }
        }
    }
    number_namesakes(&mut runs);
    runs
}

fn number_namesakes(runs: &mut [Run]) {
    let mut counts = HashMap::<_, [usize; 2]>::new();
    runs.iter().for_each(|run| counts.entry(run.name.clone()).or_default()[0] += 1);
    for run in runs {
        if let Some([_, nth]) = counts.get_mut(&run.name).filter(|[count, _]| *count > 1) {
            *nth += 1;
            run.name += &format!(" #{nth}");
        }
    }
}
