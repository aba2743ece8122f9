//! `AdminService`'s methods for databases.

use crate::{
    model::Result,
    proto::*,
    service::{Call, PageRequest},
};

pub async fn create(call: Call, request: CreateDatabaseRequest) -> Result<CreateDatabaseResponse> {
    let created = call.database_admin(&request.database)?.create(Default::default()).await?;
    Ok(CreateDatabaseResponse { database: Some(Database { name: created.name.to_string() }) })
}

pub async fn list(call: Call, request: ListDatabasesRequest) -> Result<ListDatabasesResponse> {
    let (found, next_page_token) =
        call.list_databases(PageRequest { size: request.page_size, token: request.page_token }).await?;
    let databases = found.iter().map(|database| Database { name: database.name.to_string() }).collect();
    Ok(ListDatabasesResponse { databases, next_page_token })
}

pub async fn delete(call: Call, request: DeleteDatabaseRequest) -> Result<DeleteDatabaseResponse> {
    call.database_admin(&request.database)?.delete(request.force).await?;
    Ok(DeleteDatabaseResponse {})
}
