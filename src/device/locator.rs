//! The names of devices.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::platform::Platform;
#[cfg(feature = "model")]
use crate::platform::model::{Card, Model};
#[cfg(feature = "model")]
use crate::platform::served::Served;
use crate::platform::sysfs::{PciAddress, PciFunction, Sysfs};
use crate::platform::vfio::Vfio;
use crate::share;

/// Where a card is. It parses from these:
///
/// | Text | Device |
/// |---|---|
/// | `0000:03:00.0`, `03:00.0` | That PCI function |
/// | `mlx4_0`, `mlx4_1`, ... | The cards on `vfio-pci`, in address order |
/// | `model`, `model:OPTION=VALUE,...` | A new card in software (cargo feature `model`) |
/// | `unix:PATH` | The card in software that `mlx4ctl model serve` offers there (the same feature) |
/// | `shared:PATH` | The card whose [owner](crate::share) listens there |
/// | `shared` | The one whose owner is at the [default socket](Locator::default_socket) of the obvious card |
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
    Shared(PathBuf),
}

impl Locator {
    /// The one card on `vfio-pci`, through its owner if it has one, or the model on a host that has no ConnectX at all.
    /// Under `mlx4ctl run`, which sets [`SOCKET_VARIABLE`](crate::share::SOCKET_VARIABLE), it is the card of that.
    ///
    /// # Errors
    /// [`Error::Host`], which lists the cards, if the choice is not obvious.
    pub fn discover() -> Result<Self> {
        if let Some(socket) = std::env::var_os(share::SOCKET_VARIABLE) {
            return Ok(Self(Place::Shared(socket.into())));
        }
        let Some(card) = Sysfs::host().obvious_card()? else { return "model".parse() };
        let card = Self(Place::Pci(card));
        Ok(card.owner().unwrap_or(card))
    }

    /// The owner that listens at one of this card's default sockets, if there is one.
    pub fn owner(&self) -> Option<Self> {
        let sockets = share::default_sockets(&self.socket_name());
        sockets
            .into_iter()
            .find(|socket| share::is_listening(socket))
            .map(|socket| Self(Place::Shared(socket)))
    }

    /// Where an owner of this card listens unless it is told otherwise: `NAME.sock` in `/run/mlx4-vfio` for root, and for
    /// others in `$XDG_RUNTIME_DIR/mlx4-vfio`. Without that variable it is `mlx4-vfio-UID` in the temporary directory.
    /// `NAME` is the PCI address, or `model`.
    pub fn default_socket(&self) -> PathBuf {
        self.shared_socket()
            .map_or_else(|| share::default_sockets(&self.socket_name()).swap_remove(0), PathBuf::from)
    }

    /// The socket of the card's owner, if this names one.
    pub fn shared_socket(&self) -> Option<&std::path::Path> {
        if let Place::Shared(socket) = &self.0 { Some(socket) } else { None }
    }

    fn socket_name(&self) -> String {
        self.function().map_or_else(|| "model".into(), |function| function.to_string())
    }

    /// Whether the card is software, so that no rate measured on it is a card's. A shared card's owner is asked.
    pub fn is_model(&self) -> bool {
        match &self.0 {
            Place::Shared(socket) => share::status(socket).is_ok_and(|status| status.is_model),
            place => !matches!(place, Place::Pci(_) | Place::Nth(_)),
        }
    }

    /// The card's PCI function. A model has none, and a shared card's is its owner's.
    pub fn function(&self) -> Option<PciFunction> {
        let sysfs = Sysfs::host();
        match self.0 {
            Place::Pci(address) => Some(sysfs.function(address)),
            Place::Nth(index) => sysfs.cards_on_vfio().get(index).map(|&address| sysfs.function(address)),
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
            Place::Shared(_) => {
                return Err(Error::Invalid("a shared card has been booted by its owner".into()));
            }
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
            ("shared", "") => {
                let card = Sysfs::host().obvious_card()?.map_or_else(|| "model".into(), |card| card.to_string());
                let mut sockets = share::default_sockets(&card);
                let found = sockets.iter().position(|socket| share::is_listening(socket));
                Ok(Self(Place::Shared(sockets.swap_remove(found.unwrap_or(0)))))
            }
            ("shared", path) => Ok(Self(Place::Shared(path.into()))),
            #[cfg(not(feature = "model"))]
            ("model" | "unix", _) => Err(bad("the library was built without its \"model\" feature")),
            _ => match name.strip_prefix("mlx4_") {
                Some(index) => index.parse().ok().map(Place::Nth),
                None => name.parse().ok().map(Place::Pci),
            }
            .map(Self)
            .ok_or_else(|| {
                bad("expected a PCI address such as 0000:03:00.0, mlx4_N, shared:PATH, unix:PATH, or model[:OPTION=VALUE,...]")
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
            Place::Shared(path) => write!(f, "shared:{}", path.display()),
        }
    }
}

impl fmt::Debug for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Locator({self})")
    }
}
