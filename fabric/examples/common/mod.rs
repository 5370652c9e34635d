//! What every example starts with.

use std::time::Duration;

use mlx4_fabric::cm::ConnectionManager;
use mlx4_fabric::sa::SubnetAdmin;
use mlx4_vfio::{Completion, CompletionQueue, Device, OpenOptions, PortState};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Opens a device, and waits until a subnet manager has made its first port ACTIVE.
pub fn open(name: &str) -> Result<(Device, SubnetAdmin, ConnectionManager)> {
    let device = OpenOptions::new().management(true).open(&name.parse()?)?;
    println!("on {name}, firmware {}", device.identity().firmware);
    device.port(1)?.wait_for(PortState::Active, TIMEOUT)?;
    let (admin, manager) = (SubnetAdmin::new(&device, 1)?, ConnectionManager::new(&device, 1)?);
    Ok((device, admin, manager))
}

/// Sleeps until the next completion, which must be good.
pub fn next(cq: &mut CompletionQueue) -> Result<Completion> {
    let completion = cq.wait(TIMEOUT)?.ok_or("no completion came")?;
    Ok(completion.status().map(|()| completion)?)
}
