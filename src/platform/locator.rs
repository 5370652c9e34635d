//! The names of devices.

use std::fmt;
#[cfg(feature = "model")]
use std::path::PathBuf;
use std::str::FromStr;

#[cfg(feature = "model")]
use super::model::{Card, Model};
#[cfg(feature = "model")]
use super::served::Served;
use super::sysfs::{PciAddress, Sysfs};
use super::vfio::Vfio;
use super::{PciFunction, Platform};
use crate::error::{Error, Result};

/// Where a card is. It parses from these:
///
/// | Text | Device |
/// |---|---|
/// | `0000:03:00.0`, `03:00.0` | That PCI function |
/// | `mlx4_0`, `mlx4_1`, ... | The cards on `vfio-pci`, in address order |
/// | `model`, `model:OPTION=VALUE,...` | A new card in software (cargo feature `model`) |
/// | `unix:PATH` | The card in software that `mlx4ctl model serve` offers there (the same feature) |
#[derive(Clone)]
pub struct Locator(Place);

#[derive(Clone)]
enum Place {
    Pci(PciAddress),
    Nth(usize),
    #[cfg(feature = "model")]
    Model(Card),
    #[cfg(feature = "model")]
    Socket(PathBuf),
}

impl Locator {
    /// The one card on `vfio-pci`, or the model on a host that has no ConnectX at all.
    ///
    /// # Errors
    /// [`Error::Host`], which lists the cards, if the choice is not obvious.
    pub fn discover() -> Result<Self> {
        Sysfs::host().obvious_card()?.map_or_else(|| "model".parse(), |card| Ok(Self(Place::Pci(card))))
    }

    /// Whether the card is software, so that no rate measured on it is a card's.
    pub fn is_model(&self) -> bool {
        !matches!(self.0, Place::Pci(_) | Place::Nth(_))
    }

    /// The card's PCI function. A model has none.
    pub fn function(&self) -> Option<PciFunction> {
        let sysfs = Sysfs::host();
        match self.0 {
            Place::Pci(address) => Some(sysfs.function(address)),
            Place::Nth(index) => sysfs.cards_on_vfio().get(index).map(|&address| sysfs.function(address)),
            #[cfg(feature = "model")]
            _ => None,
        }
    }

    /// The model, if it runs in this process.
    #[cfg(feature = "model")]
    pub fn model(&self) -> Option<&Card> {
        match &self.0 {
            Place::Model(card) => Some(card),
            _ => None,
        }
    }

    pub(crate) fn open(&self) -> Result<Box<dyn Platform>> {
        let sysfs = Sysfs::host();
        Ok(match &self.0 {
            Place::Pci(address) => Box::new(Vfio::open(&sysfs.function(*address))?),
            Place::Nth(index) => match sysfs.cards_on_vfio().get(*index) {
                Some(&address) => Box::new(Vfio::open(&sysfs.function(address))?),
                None => return Err(Error::host(format!("there is no {self} on vfio-pci"), sysfs.choices())),
            },
            #[cfg(feature = "model")]
            Place::Model(card) => Box::new(Model::open(card)?),
            #[cfg(feature = "model")]
            Place::Socket(path) => Box::new(Served::connect(path)?),
        })
    }
}

#[cfg(feature = "model")]
impl From<Card> for Locator {
    fn from(card: Card) -> Self {
        Self(Place::Model(card))
    }
}

impl FromStr for Locator {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |reason: &str| Error::BadLocator { text: text.into(), reason: reason.into() };
        let name = text.trim();
        match name.split_once(':').unwrap_or((name, "")) {
            #[cfg(feature = "model")]
            ("model", options) => {
                let options =
                    options.parse::<mlx4_model::Options>().map_err(|error| bad(&error.to_string()))?;
                Ok(Card::new(&options).into())
            }
            #[cfg(feature = "model")]
            ("unix", path) if !path.is_empty() => Ok(Self(Place::Socket(path.into()))),
            #[cfg(not(feature = "model"))]
            ("model" | "unix", _) => Err(bad("the library was built without its \"model\" feature")),
            _ => match name.strip_prefix("mlx4_") {
                Some(index) => index.parse().ok().map(Place::Nth),
                None => name.parse().ok().map(Place::Pci),
            }
            .map(Self)
            .ok_or_else(|| {
                bad("expected a PCI address such as 0000:03:00.0, mlx4_N, unix:PATH, or model[:OPTION=VALUE,...]")
            }),
        }
    }
}

impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Pci(address) => address.fmt(f),
            Place::Nth(index) => write!(f, "mlx4_{index}"),
            #[cfg(feature = "model")]
            Place::Model(_) => f.write_str("model"),
            #[cfg(feature = "model")]
            Place::Socket(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Debug for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Locator({self})")
    }
}
