// Loads the data that page.py embedded in the page.

const { written, runs, files, version } = JSON.parse(byId("index").textContent);

runs.forEach((run, number) => {
  run.number = number;
  run.colour = colour(number);
  run.shown = true;
  run.curves = new Map(Object.entries(run.curves));
  run.files = files.filter((file) => file.run === number);
});

async function decode(file) {
  const binary = atob(byId(`step-${file.run}-${file.split}-${file.step}`).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  const episodes = await new Response(stream).json();
  const scores = new Map(episodes.map(({ group }) => [group, []]));
  for (const { group, reward } of episodes) if (reward !== null) scores.get(group).push(reward);
  for (const episode of episodes) {
    const rewards = scores.get(episode.group);
    const joined = (messages) => messages.map(({ text }) => text).join("\n\n");
    episode.step = file.step;
    episode.numbers = new Map(Object.entries({ ...episode.metrics, ...episode.scores }));
    episode.prompt = joined(episode.messages.slice(0, episode.prompt_messages));
    episode.response = joined(episode.messages.slice(episode.prompt_messages));
    episode.groupMean = rewards.length ? sum(rewards) / rewards.length : null;
  }
  return episodes;
}

const episodesOf = (file) => (file.episodes ??= decode(file));

/** The position of the step closest to `wanted`. */
function nearest(steps, wanted) {
  let best = 0;
  steps.forEach((step, i) => {
    if (Math.abs(step - wanted) < Math.abs(steps[best] - wanted)) best = i;
  });
  return best;
}

// Spreading a long run's values into Math.min or Math.max would overflow the stack.
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const present = (values) => values.filter((value) => value !== null);
