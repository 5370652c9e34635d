//! `list`, `doctor`, `bind`, `unbind` and `borrow`, on a made-up sysfs. No kernel is behind it, so every move
//! fails there; the guest scenario `lend` has those that succeed.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use crate::lab::{Lab, Run, assert_has};

const CARD: &str = "0000:03:00.0";

pub struct Host(Lab);

impl Host {
    /// One card that `driver` has, on a host that lacks nothing.
    pub fn new(driver: &str) -> Self {
        let host = Self(Lab::new());
        host.add(CARD, 0x1007, driver, 7);
        for (name, text) in [("numa_node", "1"), ("local_cpulist", "8-15"), ("driver_override", "(null)")] {
            host.set(name, text);
        }
        for which in ["current", "max"] {
            host.set(&format!("{which}_link_speed"), "8.0 GT/s PCIe");
            host.set(&format!("{which}_link_width"), "8");
        }
        // The last line gives it CAP_IPC_LOCK, whoever runs the test.
        let status = fs::read_to_string("/proc/self/status").unwrap() + "CapEff:\t0000000000004000";
        for (path, text) in [
            ("sys/kernel/irq/30/chip_name", "IR-PCI-MSIX"),
            ("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "64"),
            ("sys/bus/pci/drivers_probe", ""),
            ("proc/self/status", &status),
            ("dev/vfio/vfio", ""),
            ("dev/vfio/7", ""),
        ] {
            host.write(path, text);
        }
        host
    }

    pub fn root(&self) -> std::path::PathBuf {
        self.0.path("")
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.0.path(path).parent().unwrap()).unwrap();
        self.0.write(path, format!("{text}\n"));
    }

    fn link(&self, path: &str, to: impl AsRef<std::path::Path>) {
        fs::create_dir_all(self.0.path(path).parent().unwrap()).unwrap();
        symlink(to, self.0.path(path)).unwrap();
    }

    fn set(&self, attribute: &str, text: &str) {
        self.write(&format!("sys/bus/pci/devices/{CARD}/{attribute}"), text);
    }

    fn get(&self, attribute: &str) -> String {
        self.0.read(&format!("sys/bus/pci/devices/{CARD}/{attribute}")).trim().into()
    }

    fn remove(&self, path: &str) {
        fs::remove_file(self.0.path(path)).unwrap();
    }

    fn add(&self, address: &str, id: u16, driver: &str, group: u32) {
        let function = format!("sys/bus/pci/devices/{address}");
        let (driver, group) =
            (format!("sys/bus/pci/drivers/{driver}"), format!("sys/kernel/iommu_groups/{group}"));
        self.write(&format!("{function}/vendor"), "0x15b3");
        self.write(&format!("{function}/device"), &format!("{id:#06x}"));
        self.write(&format!("{driver}/unbind"), "");
        self.write(&format!("{group}/reserved_regions"), "0x00000000fee00000 0x00000000feefffff msi");
        self.link(&format!("{function}/driver"), self.0.path(&driver));
        self.link(&format!("{function}/iommu_group"), self.0.path(&group));
    }

    pub fn run(&self, command: &str) -> Run {
        self.0.run(&command.replacen("ROOT", "--root .", 1))
    }
}

#[test]
fn list_shows_each_card_with_its_driver() {
    let host = Host::new("mlx4_core");
    host.set("net/ib0/flags", "0x1003");
    host.add("0000:81:00.0", 0x673c, "vfio-pci", 9);
    host.add("0000:82:00.0", 0x1017, "mlx5_core", 10);
    let rows = [
        "0000:03:00.0 15b3:1007 ConnectX-3 Pro mlx4_core - 7 1 ib0",
        "0000:81:00.0 15b3:673c ConnectX-2 vfio-pci mlx4_0 9 -",
    ];
    assert_has(&host.run("list ROOT").output(), &rows);
    assert_eq!(host.run("list --json ROOT").json()["cards"].as_array().unwrap().len(), 2);
    assert_has(&Lab::new().run("list --root .").output(), &["no ConnectX"]);
    Lab::new().run("doctor --root .").assert_fails(1, "no ConnectX");
    host.run("bind ROOT").assert_fails(1, "name one of the cards: 0000:03:00.0, 0000:81:00.0");
    host.run("doctor eth0 ROOT").assert_fails(2, "expected a PCI address");
}

#[test]
fn doctor_passes_a_ready_host() {
    let checks = &Host::new("vfio-pci").run("doctor --json ROOT").json()["cards"][0]["checks"];
    let checks = checks.as_object().unwrap();
    assert!(checks.len() == 13 && checks.values().all(|check| check["verdict"] == "ok"), "{checks:#?}");
    assert_has(checks["numa_node"]["found"].as_str().unwrap(), &["1; run on cores 8-15"]);
}

#[test]
fn doctor_gives_the_fix_for_each_failure() {
    type Spoil = fn(&Host);
    let cases: [(Spoil, i32, &str, &str); 12] = [
        (
            |host| host.set("device", "0x1004"),
            1,
            "FAILED card 0000:03:00.0 is a virtual function",
            "use its physical function",
        ),
        (|host| host.set("device", "0x01f8"), 1, "flash recovery", "mstflint"),
        (
            |host| host.remove("sys/bus/pci/devices/0000:03:00.0/iommu_group"),
            1,
            "FAILED iommu",
            "intel_iommu=on",
        ),
        (
            |host| host.write("sys/kernel/irq/30/chip_name", "PCI-MSIX"),
            1,
            "FAILED interrupt remapping",
            "allow_unsafe_interrupts",
        ),
        (
            |host| host.set("iommu_group/reserved_regions", "0x1000 0x1fff direct"),
            1,
            "0x1000-0x1fff mapped one to one",
            "move the card",
        ),
        (
            |host| host.add("0000:04:00.0", 1, "nvme", 7),
            1,
            "0000:04:00.0 is in the same IOMMU group, and is bound to nvme",
            "nvme/unbind",
        ),
        (|host| host.add("0000:03:00.1", 1, "mlx4_core", 8), 1, "FAILED siblings", "echo 0000:03:00.1 >"),
        (|host| host.remove("dev/vfio/7"), 1, "FAILED permissions", "--owner $USER"),
        (
            |host| host.remove("sys/bus/pci/devices/0000:03:00.0/driver"),
            1,
            "FAILED driver",
            "mlx4ctl bind 0000:03:00.0",
        ),
        (
            |host| host.remove("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"),
            0,
            "warning huge pages",
            "vm.nr_hugepages",
        ),
        (
            |host| host.set("current_link_width", "4"),
            0,
            "8.0 GT/s x4, but the card can do 8.0 GT/s x8",
            "slot",
        ),
        (
            |host| host.write("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "powersave"),
            0,
            "warning governor",
            "cpupower",
        ),
    ];
    for (spoil, status, found, fix) in cases {
        let host = Host::new("vfio-pci");
        spoil(&host);
        let run = host.run("doctor 03:00.0 ROOT");
        assert_eq!((run.status, run.out.matches("fix:").count()), (Some(status), 1), "{}", run.out);
        assert_has(&run.out, &[found, fix]);
        assert_eq!(host.0.read("sys/bus/pci/drivers/vfio-pci/unbind"), "\n");
    }
}

#[test]
fn a_dry_run_prints_the_steps_and_takes_none() {
    let host = Host::new("mlx4_core");
    let steps = [
        "echo vfio-pci > ",
        "echo 0000:03:00.0 > ./sys/bus/pci/devices/0000:03:00.0/driver/unbind",
        "drivers_probe",
    ];
    assert_has(
        &host.run("bind -n --owner 1234 ROOT").output(),
        &[&steps[..], &["chown 1234 ./dev/vfio/7"]].concat(),
    );
    assert_has(&host.run("borrow -n ROOT -- sleep 1").output(), &[&steps[..], &["sleep 1"]].concat());
    assert_eq!([host.get("driver_override"), host.get("driver/unbind")], ["(null)", ""]);
    assert_eq!(host.run("unbind ROOT").output(), "0000:03:00.0 is on mlx4_core\n");
    host.run("bind --owner nobody-at-all ROOT").assert_fails(2, "there is no user");
}

#[test]
fn a_card_that_is_in_use_is_left_alone() {
    let host = Host::new("mlx4_core");
    host.set("net/ib0/upper_bond0", "");
    host.set("infiniband_verbs/uverbs0/dev", "");
    host.write("proc/net/route", "Iface\tDestination\nib0\t00000000");
    host.write("proc/77/comm", "mpirun");
    host.link("proc/77/fd/3", "/dev/infiniband/uverbs0");
    host.run("bind ROOT").assert_fails(
        1,
        "ib0 has routes; ib0 carries bond0; process 77 (mpirun) has /dev/infiniband/uverbs0 open",
    );
    assert_has(&host.run("bind --force -n ROOT").output(), &["would then be on vfio-pci"]);
    host.add("0000:04:00.0", 1, "nvme", 7);
    host.run("bind --force ROOT").assert_fails(1, "same IOMMU group");
    assert_eq!(host.get("driver_override"), "(null)");

    let host = Host::new("vfio-pci");
    host.link("proc/78/fd/5", "/dev/vfio/7");
    host.run("unbind ROOT").assert_fails(1, "has /dev/vfio/7 open");
}

#[test]
fn a_half_finished_move_is_undone() {
    let host = Host::new("mlx4_core");
    host.run("bind ROOT").assert_fails(
        1,
        "vfio-pci did not take 0000:03:00.0; the kernel's log may say why. The card is as it was",
    );
    assert_eq!(host.get("driver_override"), "");

    let host = Host::new("vfio-pci");
    host.set("driver_override", "vfio-pci");
    host.run("unbind ROOT").assert_fails(1, "mlx4_core did not take");
    assert_eq!(host.get("driver_override"), "vfio-pci");
}

#[test]
fn a_borrowed_card_comes_back_from_a_job_that_never_ends() {
    let host = Host::new("vfio-pci");
    assert_has(
        &host.run("borrow --timeout 1 --then true ROOT -- sleep 1000").output(),
        &["for up to 1 s", "mlx4-borrow.log"],
    );
    let start = Instant::now();
    while !host.0.read("mlx4-borrow.log").contains("error:") {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_has(
        &host.0.read("mlx4-borrow.log"),
        &["ending the job", "SIGTERM", "0000:03:00.0 is back `true` ended", "the job failed"],
    );
    host.run("borrow --log . ROOT -- true").assert_fails(1, "cannot write .");
}

fn with_virtual_functions(driver: &str, count: u32) -> Host {
    let host = Host::new(driver);
    for nth in 1..=count {
        let address = format!("0000:03:{:02x}.{}", nth / 8, nth % 8);
        host.add(&address, 0x1004, "vfio-pci", 20 + nth);
        host.link(&format!("sys/bus/pci/devices/{address}/physfn"), format!("../{CARD}"));
    }
    host
}

#[test]
fn a_card_with_virtual_functions_is_never_moved() {
    let host = with_virtual_functions("mlx4_core", 4);
    host.write("proc/900/comm", "qemu");
    host.link("proc/900/fd/30", "/dev/vfio/24");
    for command in ["bind ROOT", "bind --force ROOT", "bind -n ROOT", "borrow ROOT -- true"] {
        let run = host.run(command);
        run.assert_fails(1, "has 4 virtual functions");
        let lines = "0000:03:00.4: on vfio-pci, process 900 (qemu) has /dev/vfio/24 open \
                     0000:03:00.1 to 0000:03:00.3: on vfio-pci, no user found";
        assert_has(&run.err, &["num_vfs=0", lines]);
        assert_eq!([run.out.as_str(), &host.get("driver_override")], ["", "(null)"]);
    }
    assert_has(&host.run("doctor ROOT").out, &["FAILED siblings 0000:03:00.0 has 4 virtual functions"]);

    let host = with_virtual_functions("mlx4_core", 1);
    host.remove("sys/bus/pci/devices/0000:03:00.1/driver");
    host.run("bind ROOT").assert_fails(1, "0000:03:00.1: no driver");
    with_virtual_functions("vfio-pci", 1).run("unbind ROOT").assert_fails(1, "sriov_numvfs");

    let host = with_virtual_functions("mlx4_core", 126);
    (21..=146).for_each(|group| host.link(&format!("proc/{group}/fd/3"), format!("/dev/vfio/{group}")));
    let err = host.run("bind ROOT").err;
    assert!(err.lines().count() == 8 && err.contains("and 120 more, 120 of them in use"), "{err}");
}

#[test]
fn a_virtual_function_is_no_card() {
    let host = with_virtual_functions("mlx4_core", 2);
    let cards = host.run("list --json ROOT").json()["cards"].take();
    assert!(cards[0]["address"] == CARD && cards[1].is_null(), "{cards}");
    assert!(!host.run("bind 04:00.0 ROOT").err.contains("03:00.1"));
    host.run("bind 03:00.1 ROOT").assert_fails(1, "use its physical function, 0000:03:00.0");
}

#[test]
fn doctor_knows_when_vfio_cannot_map_memory() {
    const MODULES: &str = "lib/modules/6.1/modules.dep";
    let loaded = |module: &str| (format!("sys/module/{module}/refcnt"), "1");
    let listed = |text| (MODULES.to_owned(), text);
    for (files, expected) in [
        (vec![("sys/kernel/iommu_groups/7/name".into(), "vfio-noiommu")], "is in VFIO's no-IOMMU mode"),
        (vec![loaded("vfio")], "modprobe vfio_iommu_type1"),
        (vec![listed("vfio.ko:")], "this kernel has no vfio_iommu_type1"),
        (vec![listed("vfio_iommu_type1.ko: vfio.ko")], "ok iommu"),
        (vec![loaded("vfio"), loaded("vfio_iommu_type1")], "ok iommu"),
    ] {
        let host = Host::new("vfio-pci");
        host.write("proc/sys/kernel/osrelease", "6.1");
        files.iter().for_each(|(path, text)| host.write(path, text));
        let run = host.run("doctor ROOT");
        assert_has(&run.out, &[expected]);
        assert_eq!(run.status, Some((expected != "ok iommu").into()), "{}", run.out);
    }
}

#[test]
fn printed_commands_quote_their_words() {
    let host = Host::new("mlx4_core");
    host.link("it's", ".");
    let steps = host.run("borrow -n --root it's -- echo $HOME").output();
    assert_has(&steps, &["> \"it's/sys/bus/pci/drivers_probe\"", "echo '$HOME'"]);
    host.add("0000:04:00.0", 1, "HDA Intel", 7);
    host.run("bind ROOT").assert_fails(1, "> '/sys/bus/pci/drivers/HDA Intel/unbind'");
}
