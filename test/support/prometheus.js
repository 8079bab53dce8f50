'use strict';

// Reads a page in Prometheus's text format, and refuses any line that is not well formed.

const LABEL = /(\w+)="((?:[^"\\\n]|\\["\\n])*)"/g;
const SAMPLE = new RegExp(`^(\\w+)(?:\\{((?:${LABEL.source},?)*)\\})? (?<value>[-+.\\de]+)$`);

class Page {
  constructor(text) {
    this.text = text;
    this.samples = (text.match(/^[^#\n].*/gm) ?? []).map(line => {
      const match = SAMPLE.exec(line);
      if (!match) throw new Error(`Not a sample: ${line}`);
      const pairs = [...(match[2] ?? '').matchAll(LABEL)].map(([, name, value]) => [
        name,
        value.replace(/\\(.)/g, (_, character) => (character === 'n' ? '\n' : character)),
      ]);
      return {
        name: match[1],
        labels: Object.fromEntries(pairs),
        value: Number(match.groups.value),
      };
    });
  }

  /** The samples of a metric that have all of `labels`. */
  find(name, labels = {}) {
    const wanted = Object.entries(labels);
    return this.samples.filter(
      each => each.name === name && wanted.every(([key, value]) => each.labels[key] === value),
    );
  }

  sum(name, labels) {
    return this.find(name, labels).reduce((total, { value }) => total + value, 0);
  }
}

module.exports = { Page };
