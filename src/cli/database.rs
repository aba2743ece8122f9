//! `lapsedb database`.

use anyhow::Result;

use super::{
    connection::{Connection, call},
    container::guarded,
    output::{Object, Output, Show},
};
use crate::proto::*;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create an empty database. Creating the container DATABASE/NAME needs no such step
    Create { database: String },
    /// List the databases
    List,
    /// Delete a database with all its containers
    Delete {
        database: String,
        /// Do not ask, though it has containers
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        match self {
            Self::Create { database } => {
                let request = CreateDatabaseRequest { database };
                output.one(&call!(connection.admin.create_database(request))?.database.unwrap_or_default())
            }
            Self::List => {
                let mut request = ListDatabasesRequest { page_size: 1000, ..Default::default() };
                loop {
                    let page = call!(connection.admin.list_databases(request))?;
                    output.many(&page.databases)?;
                    request.page_token = page.next_page_token;
                    if request.page_token.is_empty() {
                        return Ok(());
                    }
                }
            }
            Self::Delete { database, force } => {
                guarded(force, "DATABASE_NOT_EMPTY", async |force| {
                    call!(connection.admin.delete_database(DeleteDatabaseRequest { database: database.clone(), force }))
                })
                .await?;
                output.remark(&format!("Deleted the database {database}."))
            }
        }
    }
}

impl Show for Database {
    fn json(&self) -> String {
        Object::default().with("name", &self.name).end()
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        vec![("name", self.name.clone())]
    }
}
