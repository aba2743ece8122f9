//! Starts each HTTP/2 call in its connection's task, and gives it a task of its own only when it has to wait.
//!
//! A small read does less work than it takes to schedule. Its task would be stolen by another thread, which would then
//! contend with the connection for HTTP/2's lock.

use std::task::{Context, Poll, Waker};

use tokio::task::coop;

#[derive(Clone, Copy)]
pub struct EagerExecutor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for EagerExecutor {
    fn execute(&self, call: F) {
        // No wake-up is lost, since a new task is polled at once.
        let (mut call, context) = (Box::pin(call), &mut Context::from_waker(Waker::noop()));
        // Each call spends some of the connection's budget, so that a burst of them does not hold its thread.
        if let Poll::Ready(budget) = coop::poll_proceed(context) {
            budget.made_progress();
            if call.as_mut().poll(context).is_ready() {
                return;
            }
        }
        tokio::spawn(call);
    }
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

    #[tokio::test]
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
}
