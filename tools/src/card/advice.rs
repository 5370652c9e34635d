//! What to try after a failure, in the command's own flags.

use anyhow::anyhow;
use mlx4_vfio::{BadCompletion, Error, Reset, Stage};

use super::CardArgs;

const WITHOUT_INTERRUPTS: &str = "check the host's interrupt remapping, or give --no-interrupts";

impl CardArgs {
    pub(super) fn advise(&self, error: anyhow::Error) -> anyhow::Error {
        let driver = error.downcast_ref::<Error>();
        if error.is::<BadCompletion>() || matches!(driver, Some(Error::BadCompletion(_))) {
            return anyhow!(
                "the card wrote a damaged completion: {error:#}; look for PCIe or memory errors in the kernel's log, and run it again"
            );
        }
        let Some(driver) = driver else { return error };
        let stage = if let Error::BringUp { stage, .. } = driver { Some(*stage) } else { None };
        let at = stage.map(|stage| format!("bring-up stopped at stage {stage}: ")).unwrap_or_default();
        let advice = match (driver.root(), stage) {
            (Error::InterruptsLost, _) => {
                return anyhow!("the card's interrupts have stopped arriving; {WITHOUT_INTERRUPTS}");
            }
            (Error::Timeout { waiting_for, .. }, Some(Stage::EventQueues))
                if waiting_for.contains("interrupt") =>
            {
                return anyhow!(
                    "{at}the card's events come, but its interrupts do not; {WITHOUT_INTERRUPTS}"
                );
            }
            (Error::Timeout { waiting_for, .. }, Some(Stage::EventQueues))
                if waiting_for.contains("event") =>
            {
                return anyhow!(
                    "{at}the card's event for a NOP command was lost or damaged; look for IOMMU faults and PCIe errors in the kernel's log, and run it again"
                );
            }
            (Error::Host { problem, .. }, Some(Stage::EventQueues)) if problem.contains("MSI-X") => {
                return anyhow!("{at}{problem}; give --no-interrupts");
            }
            (Error::Timeout { .. }, Some(Stage::RunFirmware)) if self.reset == Reset::Function => {
                "Firmware does not start while something holds the flash semaphore; --reset reopen tells whether that is so"
            }
            (Error::Io { .. }, Some(Stage::Reset)) if self.reset == Reset::Soft => "Try --reset reopen",
            (Error::Io { .. }, Some(Stage::Reset)) => "Try --reset soft",
            (Error::Io { action, .. }, _) if action.contains("DMA") => {
                "`mlx4ctl doctor` checks the host's memory and its limits"
            }
            (Error::Unsupported(text), Some(_))
                if ["the card reports", "the firmware asks"].iter().any(|start| text.starts_with(start)) =>
            {
                "Its reply may have been damaged: look for PCIe errors in the kernel's log, and run it again"
            }
            // A card may dislike what this driver does differently from Linux.
            (Error::Command { .. } | Error::Timeout { .. } | Error::Fatal { .. }, Some(stage))
                if stage >= Stage::MapIcm && !self.like_linux =>
            {
                "Try --like-linux, or `mlx4ctl selftest`"
            }
            (Error::Command { .. }, _) => "Run it again, which resets the card",
            _ => return error,
        };
        anyhow!("{error:#}. {advice}")
    }
}
