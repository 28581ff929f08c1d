//! The provider of a build without the `qnn` feature: it cannot be opened.

use anyhow::{Result, bail};

use super::Options;

pub enum Provider {}

impl Provider {
    pub fn open(_: &Options) -> Result<Provider> {
        bail!("this pudu was built without the `qnn` feature")
    }

    pub fn compiler(&self) -> Option<&str> {
        match *self {}
    }

    pub fn compile(&self, _: Vec<u8>) -> Result<Vec<u8>> {
        match *self {}
    }

    pub fn load(&self, _: &[u8]) -> Result<Graph> {
        match *self {}
    }
}

pub enum Graph {}

impl Graph {
    pub fn run(&mut self, _: &[f32], _: &mut [f32]) -> Result<()> {
        match *self {}
    }
}
