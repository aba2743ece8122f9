//! Databases on a server that is already running. The library's storage suite includes this file too.

use std::sync::Mutex;

use tokio_postgres::{Client, Config, NoTls};

/// The URLs of the databases on Citus whose tests have ended.
static RETURNED: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Loan(String);

impl Drop for Loan {
    fn drop(&mut self) {
        RETURNED.lock().unwrap().push(self.0.clone());
    }
}

pub async fn connect(config: &Config) -> Result<Client, tokio_postgres::Error> {
    let (client, connection) = config.connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Returns the URL of a database with no containers, which is the caller's until its runtime ends. On Citus a
/// database takes seconds to make, so it is emptied and lent again.
pub async fn borrow_database(server: &str) -> String {
    let returned = RETURNED.lock().unwrap().pop();
    let url = match returned {
        Some(url) if empty(&url).await => url,
        _ => new_database(server).await,
    };
    if is_citus(&connect(&format!("{server}/postgres").parse().unwrap()).await.unwrap()).await {
        let loan = Loan(url.clone());
        tokio::spawn(async move {
            let _loan = loan;
            std::future::pending::<()>().await
        });
    }
    url
}

/// False if a node is still connected after a second. Until it has gone, it may commit.
async fn empty(url: &str) -> bool {
    let session = connect(&url.parse().unwrap()).await.unwrap();
    let nodes = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE '%lapsedb'";
    let deletions = "SELECT format('DELETE FROM %s', logicalrelid) FROM pg_dist_partition";
    for _ in 0..50 {
        if session.query(nodes, &[]).await.unwrap().is_empty() {
            for deletion in session.query(deletions, &[]).await.unwrap() {
                session.batch_execute(deletion.get(0)).await.unwrap();
            }
            return true;
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    false
}

async fn is_citus(session: &Client) -> bool {
    !session.query_typed("SELECT FROM pg_extension WHERE extname = 'citus'", &[]).await.unwrap().is_empty()
}

/// Makes an empty database, and returns its URL. If the server's `postgres` database coordinates a Citus
/// cluster, the new one does too, with the same workers.
pub async fn new_database(server: &str) -> String {
    let name = format!("test_{:016x}", rand::random::<u64>());
    let url = format!("{server}/{name}");
    let first = connect(&format!("{server}/postgres").parse().unwrap()).await.unwrap();
    let create = format!("CREATE DATABASE {name} TEMPLATE template0");
    first.batch_execute(&create).await.unwrap();
    if !is_citus(&first).await {
        return url;
    }

    // Adding a worker alters the role on it, which fails if two sessions do it at once.
    first.batch_execute("SELECT pg_advisory_lock(1)").await.unwrap();
    let login: Config = url.parse().unwrap();
    let coordinator = connect(&login).await.unwrap();
    // Fewer ranges than the default make the tables sooner.
    let prepare = format!("CREATE EXTENSION citus; ALTER DATABASE {name} SET citus.shard_count = 8");
    coordinator.batch_execute(&prepare).await.unwrap();
    for node in first.query("SELECT nodename, nodeport, groupid FROM pg_dist_node ORDER BY groupid", &[]).await.unwrap()
    {
        let (host, port): (&str, i32) = (node.get(0), node.get(1));
        let function = if node.get::<_, i32>(2) == 0 { "citus_set_coordinator_host" } else { "citus_add_node" };
        if function == "citus_add_node" {
            let mut worker = Config::new();
            worker.host(host).port(port as u16).user(login.get_user().unwrap());
            worker.password(login.get_password().unwrap_or_default());
            connect(worker.dbname("postgres")).await.unwrap().batch_execute(&create).await.unwrap();
            connect(worker.dbname(&name)).await.unwrap().batch_execute("CREATE EXTENSION citus").await.unwrap();
        }
        coordinator.execute(&format!("SELECT {function}($1, $2)"), &[&host, &port]).await.unwrap();
    }
    url
}
