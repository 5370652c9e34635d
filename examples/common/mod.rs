//! What every example starts with.

use std::time::Duration;

use mlx4_vfio::{Completion, CompletionQueue, Device, PortState};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Opens the device that the first argument names, or the model, and gives the LID of its ACTIVE first port.
pub fn open() -> Result<(Device, u16)> {
    let name = std::env::args().nth(1).unwrap_or("model".into());
    let device = Device::open(&name)?;
    println!("on {name}, firmware {}", device.identity().firmware);
    let port = device.port(1)?;
    // Activation is refused where a subnet manager has been first.
    let lid = port.activate(1, TIMEOUT).or_else(|_| port.wait_for(PortState::Active, TIMEOUT))?.lid;
    Ok((device, lid))
}

/// Sleeps until the next completion, good or bad.
pub fn next(cq: &mut CompletionQueue) -> Result<Completion> {
    Ok(cq.wait(TIMEOUT)?.ok_or("no completion came")?)
}
