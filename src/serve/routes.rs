//! What each path does.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::ALLOW;
use hyper::{Method, Request, StatusCode};
use pudu::api::{EmbeddingService, Endpoint, Service};
use serde_json::{Value, json};

use super::response::{self, Refusal, Response};
use super::upload::{BodyLimits, Upload};
use super::{Options, Server, access, answer, embeddings, page};

enum Route {
    Page(&'static page::File),
    Health,
    Models,
    Model,
    Generate(Endpoint),
    Tokenize,
    Embeddings,
}

impl Route {
    /// Clients differ in whether their base URL has the `/v1`.
    fn of(path: &str) -> Option<Route> {
        Some(match path.strip_prefix("/v1").unwrap_or(path) {
            "/health" => Route::Health,
            "/models" => Route::Models,
            "/chat/completions" => Route::Generate(Endpoint::Chat),
            "/completions" => Route::Generate(Endpoint::Completion),
            "/tokenize" => Route::Tokenize,
            "/embeddings" => Route::Embeddings,
            other if other.starts_with("/models/") => Route::Model,
            _ => Route::Page(page::find(path)?),
        })
    }

    fn methods(&self) -> &'static str {
        match self {
            Route::Page(_) | Route::Health | Route::Models | Route::Model => "GET, HEAD",
            Route::Generate(_) | Route::Tokenize | Route::Embeddings => "POST",
        }
    }
}

pub async fn respond(server: Arc<Server>, request: Request<Incoming>) -> Response {
    let report = server.options.report;
    let origin = match server.options.access.admit(request.headers()) {
        Ok(origin) => origin,
        Err(refusal) => return refusal.into_response(report),
    };
    let mut response = dispatch(server, request).await.unwrap_or_else(|refusal| refusal.into_response(report));
    access::share_with(origin, &mut response);
    response
}

async fn dispatch(server: Arc<Server>, request: Request<Incoming>) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let unknown = || Refusal::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is nothing at {path}"));
    let route = Route::of(path).ok_or_else(unknown)?;
    let methods = route.methods();
    if head.method == Method::OPTIONS {
        return Ok(access::preflight(&head.headers, methods));
    }
    if !matches!(route, Route::Page(_) | Route::Health) {
        server.options.access.check_key(&head.headers)?;
    }
    if !methods.split(", ").any(|method| head.method == method) {
        let refusal = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", format!("{path} takes {methods}"));
        return Err(refusal.with_header(ALLOW, methods));
    }

    let Options { service, embedding_service, .. } = &server.options;
    let models =
        || service.iter().map(Service::describe).chain(embedding_service.iter().map(EmbeddingService::describe));
    let most_bytes = if let Route::Generate(Endpoint::Chat) = route { server.bodies.one } else { BodyLimits::TEXT.one };
    let json = match route {
        Route::Page(file) => return Ok(file.response()),
        Route::Generate(endpoint) => {
            let upload = Upload::read(&server, body, most_bytes).await?;
            return answer::respond(server, endpoint, upload).await;
        }
        Route::Health => {
            let health =
                service.iter().map(Service::health).chain(embedding_service.iter().map(EmbeddingService::health));
            health.collect::<Result<Vec<_>, _>>()?[0].to_string()
        }
        Route::Models => json!({"object": "list", "data": Vec::from_iter(models())}).to_string(),
        Route::Model => {
            let is_named =
                |model: &Value| model["id"].as_str().is_some_and(|id| path.ends_with(&format!("/models/{id}")));
            models().find(is_named).or(models().next()).unwrap_or_default().to_string()
        }
        Route::Tokenize => {
            let upload = Upload::read(&server, body, most_bytes).await?;
            let tokenize = move |server: &Server, _place| match &server.options.service {
                Some(service) => Ok(service.tokenize(upload.bytes())?),
                None => Ok(server.options.embeddings()?.tokenize(upload.bytes())?),
            };
            answer::prepare(server, tokenize).await?
        }
        Route::Embeddings => {
            let upload = Upload::read(&server, body, most_bytes).await?;
            embeddings::respond(server, upload).await?
        }
    };
    Ok(response::json(json))
}
