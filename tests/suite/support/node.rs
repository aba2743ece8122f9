//! A server inside the test, on real storage and a clock that the test moves.

use std::{
    ops::Deref,
    time::{Duration, SystemTime},
};

use lapsedb::{Backend, Config, ManualClock, Server};
use tempfile::TempDir;

use super::{Client, borrow_database};

pub struct Node {
    pub server: Server,
    pub clock: ManualClock,
    config: Config,
    client: Client,
    directory: TempDir,
}

/// What is left of a node while its server is down.
pub struct Stopped {
    pub clock: ManualClock,
    pub config: Config,
    directory: TempDir,
}

impl Stopped {
    pub async fn start(self) -> Node {
        let Self { clock, config, directory } = self;
        let server = Server::start(config.clone()).await.unwrap();
        Node { client: Client::new(&server.endpoint()), server, clock, config, directory }
    }
}

impl Node {
    /// Where its clock starts: not on a whole second, so that rounding to one would show.
    pub const START_MILLIS: i64 = 1_800_000_000_750;

    pub fn start_time() -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(Self::START_MILLIS as u64)
    }

    pub async fn start() -> Self {
        Self::start_with(|_| {}).await
    }

    /// With the container `c`.
    pub async fn with_default(default: Option<i32>) -> Self {
        let node = Self::start().await;
        node.create_container(default).await;
        node
    }

    pub async fn start_with(configure: impl FnOnce(&mut Config)) -> Self {
        let directory = TempDir::new().unwrap();
        let clock = ManualClock::new(Self::start_time());
        let mut config = Config::for_test(&clock);
        config.backend = match std::env::var("LAPSEDB_TEST_POSTGRES") {
            Ok(server) => Backend::Postgres { url: borrow_database(&server).await, authority: None },
            Err(_) => Backend::Directory(directory.path().to_owned()),
        };
        configure(&mut config);
        Stopped { clock, config, directory }.start().await
    }

    pub async fn stop(self) -> Stopped {
        self.server.stop().await;
        Stopped { clock: self.clock, config: self.config, directory: self.directory }
    }

    pub async fn restart(self) -> Self {
        self.restart_after(|_| {}).await
    }

    /// Stops the server, lets `meanwhile` move the clock, and starts it again.
    pub async fn restart_after(self, meanwhile: impl FnOnce(&ManualClock)) -> Self {
        let stopped = self.stop().await;
        meanwhile(&stopped.clock);
        stopped.start().await
    }

    pub fn advance(&self, millis: u64) {
        self.clock.advance(Duration::from_millis(millis));
    }
}

impl Deref for Node {
    type Target = Client;
    fn deref(&self) -> &Client {
        &self.client
    }
}
