//! Runs reads of bounded size off the runtime's workers, many to a thread.
//!
//! A read that hits a cache takes less time than waking a thread for it. So a thread that is already
//! at work takes the next read too, and another starts only when reads are kept waiting, as they are
//! behind a disk or a large page. Containers take turns, so a flood on one delays another by one read.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    model::{Error, Result},
    quota::{Holder, RoundRobin},
    storage::Traits,
};

/// On a networked backend, each also holds a connection.
const THREADS: usize = 12;
/// How long a read waits before it gets a thread of its own.
const PATIENCE: Duration = Duration::from_millis(1);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Pool {
    state: Arc<Mutex<State>>,
    traits: Traits,
}

#[derive(Default)]
struct State {
    /// Each job has the time at which it came.
    jobs: RoundRobin<(Instant, Job)>,
    threads: usize,
    last_start: Option<Instant>,
}

impl Pool {
    pub fn new(traits: Traits) -> Self {
        Self { state: Arc::default(), traits }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        holder: Holder,
        read: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if !self.traits.blocks {
            return read();
        }
        let (reply, answer) = oneshot::channel();
        let has_thread = self.submit(holder, move || {
            if !reply.is_closed() {
                let _ = reply.send(read());
            }
        });
        self.wait(answer, has_thread).await
    }

    /// Queues a job, and returns whether it has started a thread for it.
    pub fn submit(&self, holder: Holder, job: impl FnOnce() + Send + 'static) -> bool {
        self.state.lock().jobs.push(holder, (Instant::now(), Box::new(job)));
        self.start_thread(PATIENCE)
    }

    /// Waits for the answer of a job, and starts a thread if that is kept waiting.
    pub async fn wait<T>(&self, answer: oneshot::Receiver<Result<T>>, has_thread: bool) -> Result<T> {
        let mut answer = answer.map(|answer| answer.map_err(|_| Error::internal("a read panicked"))?);
        if !has_thread {
            // The threads may all be in long reads, and no later read may come to notice that.
            match tokio::time::timeout(PATIENCE, &mut answer).await {
                Ok(answer) => return answer,
                Err(_) => self.start_thread(PATIENCE),
            };
        }
        answer.await
    }

    /// Starts one if a job has waited that long, and returns whether it has.
    pub fn start_thread(&self, patience: Duration) -> bool {
        // On a networked backend every read waits for its own round trips, so it gets a thread at once.
        let patience = if self.traits.shared { Duration::ZERO } else { patience };
        let is_needed = self.state.lock().needs_thread(patience);
        if is_needed {
            let state = self.state.clone();
            tokio::task::spawn_blocking(move || drain(&state));
        }
        is_needed
    }

    /// Runs long work on a thread of its own. The caller must bound how much of it runs at once.
    pub async fn run_alone<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        if !self.traits.blocks {
            return work();
        }
        tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
    }
}

impl State {
    /// True if the caller must start a thread.
    fn needs_thread(&mut self, patience: Duration) -> bool {
        let Some((since, _)) = self.jobs.peek() else { return false };
        let (now, waiting_since) = (Instant::now(), self.last_start.map_or(*since, |start| start.max(*since)));
        let start = self.threads == 0 || (self.threads < THREADS && now - waiting_since >= patience);
        if start {
            (self.threads, self.last_start) = (self.threads + 1, Some(now));
        }
        start
    }

    /// After `None` the caller's thread must end.
    fn pop(&mut self) -> Option<Job> {
        let job = self.jobs.pop().map(|(_, job)| job);
        self.threads -= usize::from(job.is_none());
        job
    }
}

fn drain(state: &Mutex<State>) {
    let next = || state.lock().pop();
    while let Some(job) = next() {
        // A read that panics fails alone, as its reply is dropped; the queue behind it goes on.
        let _ = catch_unwind(AssertUnwindSafe(job));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_lone_read_does_not_wait_for_a_long_one() {
        let pool = Pool::new(Traits { writers: 1, shards_per_transaction: 1, shared: false, blocks: true });
        let (release, released) = std::sync::mpsc::channel();
        let long = pool.run(Holder::Anyone, move || Ok(released.recv_timeout(Duration::from_secs(60))));
        let (long, short) = tokio::join!(long, pool.run(Holder::Anyone, move || Ok(release.send(()))));
        assert!(long.unwrap().is_ok() && short.unwrap().is_ok());
    }
}
