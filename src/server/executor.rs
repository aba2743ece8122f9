//! Starts each HTTP/2 call in its connection's task, and gives it a task of its own only when it has to wait.
//!
//! A small read does less work than it takes to schedule. Its task would be stolen by another thread, which would then
//! contend with the connection for HTTP/2's lock.
//!
//! A call that yields in its first poll goes straight on in its task. But hyper has then looked for its cancellation,
//! which is what the gRPC transport yields for.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::{task::coop, time::Instant};

/// A call spends a unit of the connection's scheduling budget for each such time that it begins. Tokio gives a task 128
/// units in a turn, so after about a millisecond the connection's further calls are spread over the threads.
const TIME_PER_UNIT: Duration = Duration::from_micros(10);

#[derive(Clone, Copy)]
pub struct EagerExecutor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for EagerExecutor {
    fn execute(&self, call: F) {
        // No wake-up is lost, since a new task is polled at once.
        let (mut call, context) = (Box::pin(call), &mut Context::from_waker(Waker::noop()));
        if spend_unit(context) {
            let start = Instant::now();
            // A call that panics fails alone, as it would in a task.
            let polled = catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(context)));
            let further_units = start.elapsed().as_nanos() / TIME_PER_UNIT.as_nanos();
            (0..further_units).all(|_| spend_unit(context));
            if !matches!(polled, Ok(Poll::Pending)) {
                return;
            }
        }
        tokio::spawn(call);
    }
}

/// Returns whether the task had one left.
fn spend_unit(context: &mut Context) -> bool {
    coop::poll_proceed(context).map(|unit| unit.made_progress()).is_ready()
}

#[cfg(test)]
mod tests {
    use hyper::rt::Executor;
    use tokio::sync::{mpsc, oneshot};

    use super::*;

    #[tokio::test]
    async fn a_call_that_waits_goes_on_in_a_task() {
        let ((wake, woken), (report, mut reports)) = (oneshot::channel(), mpsc::unbounded_channel());
        EagerExecutor.execute(async move {
            report.send("begun").unwrap();
            report.send(woken.await.unwrap()).unwrap();
        });
        assert_eq!(reports.try_recv(), Ok("begun"));
        wake.send("ended").unwrap();
        assert_eq!(reports.recv().await, Some("ended"));
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_first_calls_of_a_burst_run_at_once() {
        let (report, mut reports) = mpsc::unbounded_channel();
        for report in vec![report; 1000] {
            EagerExecutor.execute(async move { report.send(()).unwrap() });
        }
        assert!((1..1000).contains(&reports.len()));
        for _ in 0..1000 {
            reports.recv().await.unwrap();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_long_call_the_next_gets_a_task() {
        let (report, mut reports) = mpsc::unbounded_channel();
        EagerExecutor.execute(tokio::time::advance(Duration::from_millis(2)));
        EagerExecutor.execute(async move { report.send(()).unwrap() });
        assert!(reports.is_empty());
        reports.recv().await.unwrap();
    }

    #[tokio::test]
    async fn a_call_that_panics_spares_its_connection() {
        let (report, mut reports) = mpsc::unbounded_channel();
        EagerExecutor.execute(async { panic!("a fault in one call") });
        EagerExecutor.execute(async move { report.send(()).unwrap() });
        reports.recv().await.unwrap();
    }
}
