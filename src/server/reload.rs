//! Takes up new certificates and tokens while the server runs.
//!
//! The files are polled and their contents compared. Unlike a watch on an inode, that also sees a symbolic
//! link being swapped, which is how Kubernetes and certbot renew a file.

use std::{path::PathBuf, sync::Arc, time::Duration};

use parking_lot::RwLock;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    access::{TokenFile, Tokens},
    model::Result,
    tls::TlsFiles,
};

const INTERVAL: Duration = Duration::from_millis(250);

/// Follows files until it is dropped.
#[derive(Default)]
pub struct Reloader {
    asked: watch::Sender<()>,
    dropped: CancellationToken,
}

/// The TLS settings for the next connection. Those that are open keep theirs.
#[derive(Clone)]
pub struct Tls(Arc<RwLock<TlsAcceptor>>);

impl Tls {
    pub fn acceptor(&self) -> TlsAcceptor {
        self.0.read().clone()
    }
}

impl Reloader {
    /// Has every file read again at once, changed or not.
    pub fn reload(&self) {
        self.asked.send_replace(());
    }

    pub fn tokens(&self, path: PathBuf) -> Result<Tokens> {
        // Read before the tokens are loaded, so that a change between the two counts as one.
        let file = TokenFile(path.clone());
        let (contents, tokens) = (file.contents()?, Tokens::load(Some(path))?);
        let reloaded = tokens.clone();
        self.follow("tokens", contents, move || file.contents(), move |bytes| reloaded.reload(bytes));
        Ok(tokens)
    }

    pub fn tls(&self, files: TlsFiles) -> Result<Tls> {
        let contents = files.read()?;
        let tls = Tls(Arc::new(RwLock::new(contents.server_config()?.into())));
        let current = tls.0.clone();
        self.follow(
            "TLS files",
            contents,
            move || files.read(),
            move |contents| {
                let acceptor = contents.server_config()?.into();
                *current.write() = acceptor;
                tracing::info!("TLS files loaded");
                Ok(())
            },
        );
        Ok(tls)
    }

    /// Calls `apply` whenever `read` gives something new, starting from what is `in_force`.
    fn follow<T: Clone + PartialEq + Send + 'static>(
        &self,
        what: &'static str,
        in_force: T,
        read: impl Fn() -> Result<T> + Send + Sync + 'static,
        apply: impl Fn(&T) -> Result<()> + Send + 'static,
    ) {
        let (mut asked, read) = (self.asked.subscribe(), Arc::new(read));
        tokio::spawn(self.dropped.clone().run_until_cancelled_owned(async move {
            let (mut seen, mut tried) = (Ok(in_force.clone()), Ok(in_force));
            loop {
                let is_asked = matches!(tokio::time::timeout(INTERVAL, asked.changed()).await, Ok(Ok(())));
                let read = read.clone();
                let Ok(contents) = tokio::task::spawn_blocking(move || read()).await else { return };
                let contents = contents.map_err(|error| error.to_string());
                // An editor may be half way through saving, so only what is read twice counts.
                let is_stable = std::mem::replace(&mut seen, contents.clone()) == contents;
                if is_asked || (is_stable && contents != tried) {
                    tried = contents.clone();
                    if let Err(error) = contents.and_then(|new| apply(&new).map_err(|error| error.to_string())) {
                        tracing::error!(%error, "the {what} were not reloaded; the last ones stay in force");
                    }
                }
            }
        }));
    }
}

impl Drop for Reloader {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}
