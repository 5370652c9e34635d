//! `mlx4ctl doctor`: all that a host needs, each with its fix. It opens no device, and changes nothing.

use anyhow::{Result, ensure};
use mlx4_vfio::Error;
use mlx4_vfio::inspect::PciFunction;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{AccessFlags, access};
use procfs::FromRead;
use procfs::process::Status;
use serde::Serialize;
use serde_json::json;

use super::{Host, VFIO, entries, owner_of, product};
use crate::machine::attribute;
use crate::terminal::print;

/// What bring-up pins with the default profile, before any buffer.
const LEAST_LOCKED: u64 = 24 << 20;
/// What a client pins for its first queues and a small region.
const LEAST_LOCKED_BY_CLIENT: u64 = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The card's PCI address [default: every card]
    address: Option<String>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: Host,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// It costs only speed.
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    found: String,
    fix: Option<String>,
}

fn fine(found: impl Into<String>) -> Finding {
    Finding { verdict: Verdict::Ok, found: found.into(), fix: None }
}

fn slow(found: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { verdict: Verdict::Warning, found: found.into(), fix: Some(fix.into()) }
}

fn bad(found: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { verdict: Verdict::Failed, ..slow(found, fix) }
}

/// One of the checks that opening a card makes.
fn judge(outcome: mlx4_vfio::Result<impl Into<String>>) -> Finding {
    match outcome {
        Ok(found) => fine(found),
        Err(Error::Host { problem, fix, .. }) => bad(problem, fix),
        Err(other) => Finding { fix: None, ..bad(other.to_string(), "") },
    }
}

/// The group, and VFIO's driver for it.
fn iommu(host: &Host, card: &PciFunction) -> Finding {
    const TYPE1: &str = "vfio_iommu_type1";
    let mut finding = judge(card.iommu_group().map(|group| format!("group {group}")));
    let is_loaded = |module| host.path("sys/module").join(module).exists();
    if finding.verdict == Verdict::Failed {
        let mode = attribute(host.path("sys/module/vfio/parameters/enable_unsafe_noiommu_mode"));
        if mode.as_deref() == Some("Y") && !finding.found.contains("no-IOMMU") {
            finding.found += ", and VFIO's no-IOMMU mode cannot map memory for DMA";
        }
        return finding;
    } else if is_loaded(TYPE1) {
        return finding;
    }
    let release = attribute(host.path("proc/sys/kernel/osrelease")).unwrap_or_default();
    let is_listed =
        |list| Some(attribute(host.path("lib/modules").join(&release).join(list))?.contains(TYPE1));
    let is_installed =
        is_listed("modules.dep").map(|is_module| is_module || is_listed("modules.builtin") == Some(true));
    // A kernel that is built without it may have iommufd answer in its place.
    let has_stand_in = is_loaded("iommufd") && host.path("sys/class/misc/vfio").exists();
    match is_installed {
        Some(false) if has_stand_in => finding,
        Some(false) => bad(
            format!("this kernel has no {TYPE1}, so VFIO cannot map memory for DMA"),
            "install the kernel's other modules, or boot a kernel with CONFIG_VFIO_IOMMU_TYPE1",
        ),
        // Otherwise it comes with vfio, which `bind` loads.
        _ if is_loaded("vfio") || is_loaded("vfio_pci") => bad(
            format!("{TYPE1} is not loaded, so VFIO cannot map memory for DMA"),
            format!("run `modprobe {TYPE1}` as root"),
        ),
        _ => finding,
    }
}

fn interrupt_remapping(host: &Host) -> Finding {
    let irqs = host.path("sys/kernel/irq");
    let chips: Vec<_> =
        entries(&irqs).iter().filter_map(|irq| attribute(irqs.join(irq).join("chip_name"))).collect();
    let is_waived = attribute(host.path("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts"));
    // x86 marks the controllers that remap. Arm's ITS always does.
    if chips.iter().any(|chip| chip.starts_with("IR-") || chip.contains("ITS")) {
        fine("on")
    } else if is_waived.as_deref() == Some("Y") {
        fine("off, and VFIO has been told to allow that")
    } else {
        bad(
            "no interrupt is remapped, so VFIO will refuse the IOMMU",
            "enable it in the machine's firmware and boot without intremap=off, or load vfio_iommu_type1 with \
             allow_unsafe_interrupts=1",
        )
    }
}

fn reserved_regions(card: &PciFunction) -> Finding {
    let regions = attribute(card.path().join("iommu_group/reserved_regions")).unwrap_or_default();
    match regions.lines().find_map(|line| line.strip_suffix(" direct")) {
        Some(range) => bad(
            format!(
                "the machine's firmware wants {} mapped one to one, which VFIO cannot do",
                range.replace(' ', "-")
            ),
            "turn off its monitoring of this slot (on HPE, \"shared memory features\"), or move the card",
        ),
        None => fine(format!("{}, which the driver avoids", regions.lines().count())),
    }
}

fn permissions(host: &Host, card: &PciFunction, group: &str) -> Finding {
    if card.driver().as_deref() != Some(VFIO) {
        return fine("not known until the card is on vfio-pci");
    }
    let is_closed = |file: &&str| {
        access(&host.path("dev/vfio").join(file), AccessFlags::R_OK | AccessFlags::W_OK).is_err()
    };
    match ["vfio", group].into_iter().find(is_closed) {
        None => fine(format!("you may open /dev/vfio/{group}")),
        Some("vfio") => {
            bad("you cannot open /dev/vfio/vfio", "run `modprobe vfio && chmod 666 /dev/vfio/vfio` as root")
        }
        Some(_) => bad(
            format!("you cannot open /dev/vfio/{group}"),
            format!("run `mlx4ctl bind {card} --owner $USER` as root"),
        ),
    }
}

/// Each process is charged for the memory that it maps, so a client needs a limit of its own.
fn locked_memory(host: &Host, is_client: bool) -> Finding {
    let (least, who) =
        if is_client { (LEAST_LOCKED_BY_CLIENT, "a client") } else { (LEAST_LOCKED, "the card") };
    const IPC_LOCK: u64 = 1 << 14;
    let status = Status::from_file(host.path("proc/self/status"));
    let fix = "raise it with `ulimit -l unlimited`, or with a memlock line in /etc/security/limits.conf";
    match getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(limit, _)| limit) {
        _ if status.is_ok_and(|status| status.capeff & IPC_LOCK != 0) => fine("unlimited for this user"),
        RLIM_INFINITY => fine("unlimited"),
        limit if limit < least => {
            bad(format!("the limit is {} KiB, and {who} needs {} KiB or more", limit >> 10, least >> 10), fix)
        }
        limit => fine(format!("{} MiB, of which buffers can have {}", limit >> 20, (limit - least) >> 20)),
    }
}

fn huge_pages(host: &Host) -> Finding {
    let free = attribute(host.path("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"));
    let transparent = attribute(host.path("sys/kernel/mm/transparent_hugepage/enabled"));
    match free.and_then(|count| count.parse::<u64>().ok()) {
        Some(count) if count >= LEAST_LOCKED >> 21 => fine(format!("{count} free")),
        _ if transparent.is_some_and(|mode| !mode.contains("[never]")) => {
            fine("transparent ones, while memory allows")
        }
        _ => slow("none, so the IOMMU has more pages to look up", "run `sysctl vm.nr_hugepages=256` as root"),
    }
}

fn express_link(card: &PciFunction) -> Finding {
    let link = |which: &str| {
        let [speed, width] =
            ["speed", "width"].map(|name| attribute(card.path().join(format!("{which}_link_{name}"))));
        Some(format!("{} x{}", speed?.trim_end_matches(" PCIe"), width?))
    };
    match (link("current"), link("max")) {
        (Some(current), Some(best)) if current != best => {
            slow(format!("{current}, but the card can do {best}"), "move it to a wider or faster slot")
        }
        (current, _) => fine(current.unwrap_or("not known".into())),
    }
}

fn numa_node(card: &PciFunction) -> Finding {
    let [node, cores] = ["numa_node", "local_cpulist"].map(|name| attribute(card.path().join(name)));
    match node.zip(cores).filter(|(node, _)| node != "-1") {
        Some((node, cores)) => fine(format!("{node}; run on cores {cores}, as `mlx4ctl bench` does")),
        None => fine("the host has one"),
    }
}

fn governor(host: &Host) -> Finding {
    match attribute(host.path("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")) {
        Some(name) if name != "performance" => slow(
            format!("{name}, so latencies will vary"),
            "run `cpupower frequency-set -g performance` as root",
        ),
        name => fine(name.unwrap_or("none".into())),
    }
}

fn examine(host: &Host, card: &PciFunction) -> Vec<(&'static str, Finding)> {
    let mut findings = vec![("card", judge(card.check_identity().map(|()| product(card))))];
    if findings[0].1.verdict == Verdict::Failed {
        return findings;
    }
    findings.push(("iommu", iommu(host, card)));
    let owner = owner_of(card);
    let is_client = owner.is_some();
    if let Ok(group) = card.iommu_group() {
        findings.extend([
            ("interrupt remapping", interrupt_remapping(host)),
            ("reserved regions", reserved_regions(card)),
            ("group", judge(card.check_group().map(|()| "no other member has a kernel driver"))),
            // A client opens no file of VFIO's: its owner lends it those.
            ("permissions", owner.map_or_else(|| permissions(host, card, &group), judge)),
        ]);
    }
    findings.extend([
        ("siblings", judge(card.check_siblings().map(|()| "no other function has a kernel driver"))),
        ("driver", judge(card.check_driver().map(|()| VFIO))),
        ("locked memory", locked_memory(host, is_client)),
        ("huge pages", huge_pages(host)),
        ("pcie link", express_link(card)),
        ("numa node", numa_node(card)),
        ("governor", governor(host)),
    ]);
    findings
}

pub fn run(args: &Args) -> Result<()> {
    let cards = match args.host.cards() {
        all if args.address.is_none() && !all.is_empty() => all,
        _ => vec![args.host.card(args.address.as_deref())?],
    };
    let (mut documents, mut failures) = (Vec::new(), 0);
    for card in cards {
        let findings = examine(&args.host, &card);
        failures += findings.iter().filter(|(_, finding)| finding.verdict == Verdict::Failed).count();
        let checks: serde_json::Map<_, _> =
            findings.iter().map(|(name, finding)| (name.replace(' ', "_"), json!(finding))).collect();
        documents.push(json!({ "address": card.to_string(), "checks": checks }));
        let mut text = card.to_string();
        for (name, Finding { verdict, found, fix }) in findings {
            text += &format!("\n  {:7} {name:20} {found}", ["ok", "warning", "FAILED"][verdict as usize]);
            text.extend(fix.map(|fix| format!("\n  {:28} fix: {fix}", "")));
        }
        if !args.json {
            print(text)?;
        }
    }
    if args.json {
        print(format_args!("{:#}", json!({ "cards": documents })))?;
    }
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}
