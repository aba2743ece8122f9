//! A runtime that is safe to drop anywhere.

use std::io;

use tokio::runtime::{Builder, Runtime};

/// Dropping it ends its tasks, and so closes their sockets. It is `None` only then.
pub struct OwnedRuntime(Option<Runtime>);

impl OwnedRuntime {
    pub fn new(builder: &mut Builder) -> io::Result<Self> {
        builder.thread_name("lapsedb-postgres").enable_all().build().map(Some).map(Self)
    }
}

impl std::ops::Deref for OwnedRuntime {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        self.0.as_ref().expect("it is taken only when it is dropped")
    }
}

impl Drop for OwnedRuntime {
    fn drop(&mut self) {
        // A plain drop would wait, which is not allowed inside another runtime.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
