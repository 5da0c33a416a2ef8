//! Readiness and the watchdog.

use std::sync::mpsc::{SyncSender, sync_channel};

use sd_notify::NotifyState;

/// Sends from a thread of its own, since the socket blocks while the service manager is busy.
pub struct Systemd(Option<SyncSender<NotifyState<'static>>>);

impl Systemd {
    pub fn from_environment() -> Self {
        Self(std::env::var_os("NOTIFY_SOCKET").map(|_| {
            let (sender, states) = sync_channel(64);
            std::thread::spawn(move || {
                for state in states {
                    if let Err(error) = sd_notify::notify(&[state]) {
                        tracing::debug!("cannot notify the service manager: {error}");
                    }
                }
            });
            sender
        }))
    }

    pub fn tell(&self, state: NotifyState<'static>) {
        if let Some(sender) = &self.0 {
            drop(sender.try_send(state));
        }
    }
}
