//! The messages of a chat.

use pudu::{Message, Role};

#[derive(Clone)]
pub struct Conversation {
    pub system: Option<Message>,
    history: Vec<Message>,
    /// Those before it no longer fit in the context. They are still saved.
    pub first_seen: usize,
}

impl Conversation {
    pub fn new(mut history: Vec<Message>) -> Conversation {
        let system = history.first().is_some_and(|first| first.role == Role::System).then(|| history.remove(0));
        Conversation { system, history, first_seen: 0 }
    }

    pub fn with(&self, message: Message) -> Conversation {
        let mut longer = self.clone();
        longer.history.push(message);
        longer
    }

    pub fn len(&self) -> usize {
        self.history.len()
    }

    /// The system prompt, and the history from `start` on.
    pub fn messages(&self, start: usize) -> Vec<Message> {
        self.system.iter().chain(&self.history[start..]).cloned().collect()
    }

    /// Where each turn that the model still sees begins. A turn is a user's message and all that answers it.
    pub fn turn_starts(&self) -> Vec<usize> {
        let starts_turn = |&index: &usize| index == self.first_seen || self.history[index].role == Role::User;
        (self.first_seen..self.history.len()).filter(starts_turn).collect()
    }

    /// Whether a message that the model still sees, and that lies before `start`, has an image.
    pub fn sees_image_before(&self, start: usize) -> bool {
        self.history[self.first_seen..start].iter().any(Message::has_image)
    }

    /// Takes the last turn back, and gives its message.
    pub fn undo(&mut self) -> Option<Message> {
        let last_question = |history: &[Message]| history.iter().rposition(|message| message.role == Role::User);
        let question = self.history.drain(last_question(&self.history)?..).next();
        if self.first_seen >= self.history.len() {
            self.first_seen = last_question(&self.history).unwrap_or(0);
        }
        question
    }
}
