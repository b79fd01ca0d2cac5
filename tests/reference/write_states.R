# Writes states.json. Run from this folder: Rscript write_states.R
# tests/models/histories.py builds the same tables.
library(survival)
library(jsonlite)
data(prothr, package = "mstate")
control <- coxph.control(eps = 1e-12, toler.chol = 1e-14, iter.max = 100)

# A row a stay, from the times at which each subject reaches the states, in this order if tied.
stays <- function(subjects, first, end, ...) {
  reached <- cbind(...)
  rows <- do.call(rbind, lapply(seq_len(nrow(subjects)), function(i) {
    times <- sort(reached[i, ])
    if (!length(times) || max(times) < end[i]) times <- c(times, none = end[i])
    times <- times[!duplicated(times, fromLast = TRUE)]
    data.frame(
      id = subjects$id[i], start = c(0, head(times, -1)), stop = times,
      from = c(first, head(names(times), -1)), to = names(times)
    )
  }))
  rows$from <- factor(rows$from, c(first, colnames(reached)))
  rows$to <- factor(rows$to, c("none", colnames(reached)))
  merge(rows, subjects, by = "id")
}
when <- function(time, status) ifelse(status == 1, time, NA)

mgus <- with(mgus2, stays(mgus2, "mgus", futime, pcm = when(ptime, pstat), dead = when(futime, death)))
mgus$w <- 0.5 + mgus$id %% 4 / 2
leukaemia <- with(myeloid, stays(
  myeloid, "new", futime, response = crtime, transplant = txtime, relapse = rltime, dead = when(futime, death)
))
liver <- as.data.frame(prothr)
liver <- liver[order(liver$id, liver$Tstart, liver$Tstop, -liver$status), ]
liver <- liver[!duplicated(liver[c("id", "Tstart", "Tstop", "from")]), ]
liver <- liver[!liver$id %in% liver$id[liver$Tstart == liver$Tstop], ]
liver$to <- factor(liver$to * liver$status, 0:3)
liver$from <- factor(liver$from)
causes <- transform(mgus2, time = ifelse(pstat == 1, ptime, futime), cause = factor(ifelse(pstat == 1, 1, 2 * death)))
causes <- transform(causes, late = pmin(id %% 5 * 6, time - 1))

at <- function(curves, times) {
  taken <- findInterval(times, curves$time)
  if (length(dim(curves$pstate)) == 2) curves$pstate[taken, ] else aperm(curves$pstate[taken, , , drop = FALSE], c(2, 1, 3))
}
estimates <- function(fit) {
  list(
    coef = I(unname(coef(fit))), se = I(unname(sqrt(diag(fit$var)))), naive_se = I(sqrt(diag(fit$naive.var))),
    loglik = fit$loglik, score = fit$score, wald = as.numeric(fit$wald.test)
  )
}
# `places` says which coefficient each column has in each transition.
multi <- function(fit, new = NULL, times = NULL, ...) {
  ends <- sapply(strsplit(colnames(fit$cmap), ":"), function(pair) fit$states[as.integer(pair)])
  case <- c(estimates(fit), list(states = fit$states, transitions = t(ends), places = t(fit$cmap)))
  if (!is.null(new)) case <- c(case, list(new = new, times = times, probabilities = at(survfit(fit, new, stype = 2, ...), times)))
  case
}
patients <- data.frame(age = c(60, 80), sex = c("F", "M"), mspike = c(1.2, 2.5))
months <- c(12, 60, 120.5, 300)
arms <- data.frame(trt = c("A", "B"), sex = c("f", "m"))
treatments <- data.frame(treat = c("Placebo", "Prednisone"))
cases <- list()
for (ties in c("breslow", "efron")) {
  # R's multi-state curves miscount Efron's risk sets; see `mgus_efron_curves` below.
  new <- function(rows) if (ties == "breslow") rows
  fit <- coxph(Surv(start, stop, to) ~ age + sex + mspike, mgus, id = id, istate = from, ties = ties, control = control)
  cases[[paste0("mgus_", ties)]] <- multi(fit, new(patients), months)
  if (ties == "breslow") cases$mgus_later <- multi(fit, patients, months[-1], start.time = 24, p0 = c(0.25, 0.75, 0))
  if (ties == "efron") cases$mgus_efron$zph <- cox.zph(fit)$table[, "chisq"]
  fit <- coxph(Surv(Tstart, Tstop, to) ~ treat, liver, id = id, istate = from, ties = ties, control = control)
  cases[[paste0("prothr_", ties)]] <- multi(fit, new(treatments), c(100, 1000, 4000), p0 = c(0, 1, 0))
}
fit <- coxph(Surv(start, stop, to) ~ trt + sex, leukaemia, id = id, istate = from, ties = "breslow", control = control)
cases$myeloid_breslow <- multi(fit, arms, c(50, 200, 365, 1500))
fit <- coxph(Surv(time, cause) ~ age + sex + mspike, causes, id = id, ties = "breslow", control = control)
cases$causes_breslow <- multi(fit, patients, months)
fit <- coxph(
  list(Surv(start, stop, to) ~ age, 1:3 + 2:3 ~ sex / common, 1:2 ~ mspike), mgus,
  id = id, istate = from, weights = w, ties = "breslow", control = control
)
cases$mgus_shared <- multi(fit)
fit <- coxph(Surv(start, stop, to) ~ age + strata(sex), mgus, id = id, istate = from, ties = "breslow", control = control)
curves <- survfit(fit, data.frame(age = 70), stype = 2)
men <- -seq_len(curves$strata[1])
cases$mgus_strata <- c(multi(fit), list(times = months, men = curves$pstate[men, 1, ][findInterval(months, curves$time[men]), ]))

# Efron's jumps from an ordinary fit to each transition, multiplied as `stype = 2` defines.
known <- mgus[!is.na(mgus$mspike), ]
jumps <- sapply(list(c("mgus", "pcm"), c("mgus", "dead"), c("pcm", "dead")), function(pair) {
  fit <- coxph(Surv(start, stop, to == pair[2]) ~ age + sex + mspike, known[known$from == pair[1], ], control = control, model = TRUE)
  diff(summary(survfit(fit, patients[2, ]), times = 0:120, extend = TRUE)$cumhaz)
})
p <- c(1, 0, 0)
for (k in 1:120) {
  a <- rbind(c(0, jumps[k, 1:2]), c(0, 0, jumps[k, 3]), 0)
  p <- as.numeric(p %*% Matrix::expm(a - diag(rowSums(a))))
}
cases$mgus_efron_curves <- p

curves <- survfit(Surv(start, stop, to) ~ 1, mgus, id = id, istate = from, weights = w)
cases$aalen_johansen <- list(
  times = months, probabilities = at(curves, months), expected = unname(summary(curves, rmean = 300)$table[, "rmean"])
)

subdistribution <- function(outcome, data, terms, new, times, etype = "1", strata = "") {
  environment(outcome) <- environment()
  rows <- finegray(update(outcome, paste("~ id +", terms, strata)), data, etype = etype, id = id)
  rows$sex <- data$sex[match(rows$id, data$id)]
  formula <- as.formula(paste("Surv(fgstart, fgstop, fgstatus) ~", terms, strata))
  fit <- coxph(formula, rows, weights = fgwt, cluster = id, control = control, model = TRUE)
  if (strata != "") return(estimates(fit))
  curves <- summary(survfit(fit, new), times = times)
  c(estimates(fit), list(
    new = new, times = times, incidence = t(1 - curves$surv), incidence_se = t(curves$std.err),
    zph = cox.zph(fit, "identity")$table[, "chisq"]
  ))
}
causes <- causes[!is.na(causes$mspike), ]
terms <- "age + sex + mspike"
cases$fine_gray <- subdistribution(Surv(time, cause) ~ 1, causes, terms, patients, months)
cases$fine_gray_death <- subdistribution(Surv(time, cause) ~ 1, causes, terms, patients, months, "2")
cases$fine_gray_strata <- subdistribution(Surv(time, cause) ~ 1, causes, "age + mspike", strata = "+ strata(sex)")
cases$fine_gray_late <- subdistribution(Surv(late, time, cause) ~ 1, causes, terms, patients, months)
pieces <- survSplit(Surv(late, time, cause) ~ ., causes[causes$id <= 1000, ], cut = 48)
pieces$mspike <- pieces$mspike + (pieces$late >= 48) * pieces$id %% 3
cases$fine_gray_pieces <- subdistribution(Surv(late, time, cause) ~ 1, pieces, terms, patients, months)

write_json(
  list(survival = as.character(packageVersion("survival")), cases = cases),
  "states.json", auto_unbox = TRUE, digits = I(13)
)
