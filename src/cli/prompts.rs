//! `--prompts`: many answers from one load of the model, printed in the order of their lines.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use pudu::{Cancel, Completion, Event, Request, Ticket};
use serde::Serialize;
use serde_json::value::RawValue;

use super::feed::Feed;
use super::input::Line;
use super::prompt_line::Fields;
use super::record::Record;
use super::run::{PromptBar, Runner, check_whole, show_notes};
use super::{console, interrupt};

#[derive(Serialize)]
struct Outcome<'a> {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(flatten)]
    record: Option<Record<'a>>,
}

/// A line that has been read and not yet printed.
struct Job {
    line: usize,
    id: Option<Box<RawValue>>,
    task: Result<Task, pudu::Error>,
}

struct Task {
    ticket: Ticket,
    request: Request,
    started: bool,
    completion: Option<Completion>,
}

impl Job {
    fn is_done(&self) -> bool {
        !matches!(self.task, Ok(Task { completion: None, .. }))
    }
}

/// A line that has been read and not yet submitted.
struct Waiting {
    line: usize,
    id: Option<Box<RawValue>>,
    request: Result<Request, pudu::Error>,
}

pub fn run(mut runner: Runner, mut feed: Feed) -> Result<()> {
    let placement = runner.session.placement();
    console::announce(&placement, runner.session.notes());
    let mut total = 0;
    let mut failed = 0;
    let mut unreadable = None;
    // It needs another context, and so waits for those before it to end.
    let mut held = None;
    let mut jobs = VecDeque::new();
    let mut bar = PromptBar::new(&runner.session);
    let cancel = Cancel::default();
    interrupt::during(&cancel, || {
        while !(feed.is_over || unreadable.is_some()) || held.is_some() || !jobs.is_empty() {
            if jobs.is_empty()
                && let Some(waiting) = held.take()
            {
                held = submit(&mut runner, waiting, &mut jobs);
            }
            // Knowing the next prompts lets a windowed or recurrent model keep its state where they part.
            while runner.session.pending() < 2 * placement.sequences && held.is_none() && !cancel.is_cancelled() {
                match feed.next(jobs.is_empty()) {
                    Some(Ok(line)) => {
                        total += 1;
                        let waiting = parse(&runner, line, &cancel);
                        held = submit(&mut runner, waiting, &mut jobs);
                    }
                    Some(Err(fault)) => unreadable = Some(fault),
                    None => break,
                }
            }
            runner.session.step(|ticket, event| note_event(&mut jobs, ticket, event, &mut bar));
            while let Some(job) = jobs.pop_front_if(|job| job.is_done()) {
                // Only a signal ends a line before its turn.
                if job.task.as_ref().is_ok_and(|task| !task.started) {
                    interrupt::check()?;
                }
                failed += usize::from(!print(&runner, job)?);
            }
            if jobs.is_empty() {
                interrupt::check()?;
            }
        }
        anyhow::Ok(())
    })?;
    unreadable.map_or(Ok(()), Err)?;
    ensure!(total > 0, "the input has no prompts");
    ensure!(failed == 0, "{failed} of {total} prompts failed; their lines have an \"error\"");
    Ok(())
}

fn parse(runner: &Runner, (line, text): Line, cancel: &Cancel) -> Waiting {
    let mut fields = text.and_then(|text| Fields::parse(&text));
    let id = fields.as_mut().ok().and_then(Fields::take_id);
    let mut request = fields.and_then(|fields| fields.request(runner)).map_err(pudu::Error::from);
    if let Ok(request) = &mut request {
        request.cancel = cancel.clone();
    }
    Waiting { line, id, request }
}

/// Gives the line back if it has to wait.
fn submit(runner: &mut Runner, Waiting { line, id, request }: Waiting, jobs: &mut VecDeque<Job>) -> Option<Waiting> {
    let task = match request.and_then(|request| Ok((runner.session.prepare_growing(&request)?, request))) {
        Ok((None, request)) => return Some(Waiting { line, id, request: Ok(request) }),
        Ok((Some(generation), request)) => {
            runner.recipe.prompt_cache = None;
            Ok(Task { ticket: runner.session.submit(generation), request, started: false, completion: None })
        }
        Err(error) => Err(error),
    };
    jobs.push_back(Job { line, id, task });
    None
}

fn note_event(jobs: &mut VecDeque<Job>, ticket: Ticket, event: Event, bar: &mut PromptBar) {
    if !matches!(event, Event::Encoding { .. } | Event::Prefill { .. } | Event::Finished(_)) {
        return;
    }
    let Some(job) = jobs.iter_mut().rfind(|job| job.task.as_ref().is_ok_and(|task| task.ticket == ticket)) else {
        return;
    };
    match (event, &mut job.task) {
        (event @ (Event::Encoding { .. } | Event::Prefill { .. }), Ok(task)) => {
            task.started = true;
            bar.follow(&event);
        }
        (Event::Finished(Ok(completion)), Ok(task)) => task.completion = Some(completion),
        (Event::Finished(Err(error)), task) => *task = Err(error),
        _ => {}
    }
}

/// Says whether the line was answered whole.
fn print(runner: &Runner, Job { line, id, task }: Job) -> Result<bool> {
    let mut outcome = Outcome { line, id, error: task.as_ref().err().map(console::explain), record: None };
    if let Ok(Task { request, completion: Some(completion), .. }) = &task {
        show_notes(&runner.session, completion);
        outcome.error = check_whole(request, completion).err().map(|cut| cut.to_string());
        outcome.record = Some(runner.record(request, completion));
    }
    say!("{}", serde_json::to_string(&outcome)?)?;
    Ok(outcome.error.is_none())
}
