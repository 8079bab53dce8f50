// Checks generated cases against a model, with no sockets, and prints what it counted.
//
//   MODEL_RUNS=100000 MODEL_SEED=2 node test/model/in-memory.js client|routes|users
const { check, setting } = require('./check');

// Errors are routine here, and only their messages are printed.
Error.stackTraceLimit = 0;

const SUBJECTS = {
  client() {
    const { checkSequence } = require('./agreement');
    const { sequence } = require('./sequences');
    const { InMemory } = require('./transports');
    const transport = new InMemory();
    return [sequence, 300, (each, counts) => checkSequence(transport, each, counts)];
  },
  routes: () => [require('./route-model').routingCase, 1000, require('./route-index').checkRoutes],
  users: () => [require('./graph-users').usersCase, 500, require('./graph-users').checkUsers],
};

async function main(subject) {
  if (!Object.hasOwn(SUBJECTS, subject)) throw new Error('Name a subject: client, routes or users');
  const [arbitrary, quickRuns, body] = SUBJECTS[subject]();
  let done = 0;
  const counts = await check(arbitrary, setting('MODEL_RUNS', quickRuns), async (...given) => {
    await body(...given);
    if (++done % 1000 === 0) console.error(`${done} cases passed`);
  });
  const { user, system } = process.cpuUsage();
  console.log(JSON.stringify({ ...counts, cpuSeconds: Math.round((user + system) / 1e6) }));
}

main(process.argv[2]).catch(error => {
  console.error(error.message);
  process.exitCode = 1;
});
